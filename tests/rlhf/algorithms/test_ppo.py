import copy
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import tensor
from torch.testing import assert_close

import rlhf
from benchmarks.gpu_check import stock_logprobs
from benchmarks.tiny import tiny_model, tiny_tokenizer
from rlhf.algorithms.ppo import PPO, rewards_per_token, token_advantages
from rlhf.types import Completion, Episode, Trajectory
from tests.helpers import ROOT, read_lines, without_times, write_lines
from tests.rlhf.support import (
    SMALL,
    objects,
    pairs,
    save_model,
    talkative_model,
    tiny_classifier,
    trainer_of,
    watch_gradients,
)


def digits(completions):
    return [sum(map(str.isdigit, text)) / 4 for text in completions]


def ppo_trainer(given=None, **settings):
    return trainer_of(PPO, rlhf.PPOConfig(**SMALL | {"unfinished_penalty": 1} | settings), given or objects())


def run_ppo(given=None, **settings):
    return rlhf.ppo(rlhf.PPOConfig(**SMALL | settings), **given or objects())


def test_the_score_lands_on_the_last_token_of_its_own_reply():
    replies = [Trajectory(None, [Completion([1], [5] * length)], [], score) for length, score in ((3, 1), (2, 8))]
    rewards, config = torch.cat([rewards_per_token(each, 0) for each in replies]), rlhf.PPOConfig(gae_lambda=0.5)
    advantages = token_advantages(config, rewards, torch.zeros(5), tensor([3, 2]), tensor([False] * 2), tensor([]))
    assert advantages.tolist() == [0.25, 0.5, 1, 4, 8]


def test_each_turn_has_its_reward_and_only_a_truncated_episode_goes_on_from_its_last_state():
    turns = [Completion([1], [5, 2]), Completion([1, 5, 2, 9], [2])]
    rewards = rewards_per_token(Trajectory(None, turns, [], 7, episode=Episode((0,), [2, 4])), 0.5)
    assert rewards.tolist() == [0, 2, 4.5]
    config, values = rlhf.PPOConfig(gamma=0.5, gae_lambda=1), torch.ones(6)
    found = token_advantages(config, rewards.repeat(2), values, tensor([3, 3]), tensor([True, False]), tensor([8.0]))
    assert (found + values).tolist() == [3.125, 6.25, 8.5, 2.125, 4.25, 4.5]


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_a_second_step_equals_the_algorithm_written_out(critic):
    """With stock transformers and Python loops, from the same samples."""
    trainer = ppo_trainer(lora_rank=0, passes=1, kl_coef=0.3, gae_lambda=0.9, temperature=0.8, critic=critic)
    trainer.train_step()  # so that the policy has left the reference, and the values have left zero
    policy, reference, separate = talkative_model(), talkative_model(), tiny_classifier().requires_grad_()
    if critic == "shared":
        trunk, head = policy.model, copy.deepcopy(trainer.critic.trained)
    else:
        separate.load_state_dict(trainer.critic.trained.model.state_dict())
        trunk, head = separate.model, separate.score
    policy.load_state_dict(trainer.network.model.state_dict())
    groups = trainer.rollout()
    samples = [sample for group in groups for sample in group]
    assert {sample.finished for sample in samples} == {False, True}

    logprobs, values, advantages = [], [], []
    for sample in samples:
        each = sample.turns[0]
        logprobs.append(stock_logprobs(policy, [each], 0.8))
        states = trunk(tensor([each.inputs])).last_hidden_state[0, len(each.prompt) - 1 :]
        values.append(head(states)[:, 0])
        rewards = (-0.3 * (logprobs[-1] - stock_logprobs(reference, [each], 0.8))).tolist()
        rewards[-1] += sample.reward - (0 if sample.finished else 1)
        backwards, advantage, next_value = [], 0.0, 0.0
        for reward, value in zip(rewards[::-1], values[-1].tolist()[::-1], strict=True):
            advantage, next_value = reward + next_value - value + 0.9 * advantage, value
            backwards.append(advantage)
        advantages += backwards[::-1]
    logprobs, values, advantages = torch.cat(logprobs), torch.cat(values), tensor(advantages)
    whitened = (advantages - advantages.mean()) / advantages.std()
    value_loss = 0.5 * (values - (values.detach() + advantages)).square().mean()
    loss = -((logprobs - logprobs.detach()).exp() * whitened).mean() + 0.1 * value_loss
    loss.backward()

    gradients = watch_gradients(trainer)
    trainer.rollout = lambda: groups
    assert trainer.train_step().metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = [each.grad for each in torch.nn.ModuleList([policy, trunk, head]).parameters()]
    assert_close(list(gradients[0].values()), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 8])
@pytest.mark.parametrize(("family", "critic"), [("llama", "shared"), ("llama", "separate"), ("lfm2", "shared")])
def test_ppo_learns(family, critic, lora_rank):
    settings = {"steps": 20, "prompts_per_step": 16, "max_new_tokens": 4, "unfinished_penalty": 0, "lr": 5e-3}
    model = tiny_model(family, block_auto_adjust_ff_dim=False)  # or LFM2 is four times as wide as the others
    run = run_ppo(objects(model, digits), critic=critic, lora_rank=lora_rank, **settings)
    first, *_, last = read_lines(run.path / "metrics.jsonl")
    assert first["kl"] < 1e-9
    assert max(first["sampler_gap"], last["sampler_gap"]) < 1e-4
    assert first["reward"] < 0.25 < 0.5 < last["reward"]


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_micro_batches_change_nothing(critic):
    def gradients(tokens):
        trainer = ppo_trainer(critic=critic, micro_batch_tokens=tokens, lr=0, minibatches=2)
        seen = watch_gradients(trainer)
        trainer.train_step()
        return seen

    assert_close(gradients(1), gradients(0), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("train", [rlhf.ppo, rlhf.grpo])
def test_a_larger_penalty_gives_a_smaller_kl(train):
    def last_kl(coef):
        settings = SMALL | {"steps": 15, "prompts_per_step": 8, "max_new_tokens": 4, "kl_coef": coef, "lr": 2e-3}
        config = (rlhf.PPOConfig if train is rlhf.ppo else rlhf.GRPOConfig)(**settings)
        lines = read_lines(train(config, **objects(tiny_model(), digits)).path / "metrics.jsonl")
        return sum(line["kl"] for line in lines[-5:])

    assert last_kl(3.0) < last_kl(0.01) / 2


def test_the_critic_starts_as_the_reward_model_and_leaves_it_unchanged():
    trainer = ppo_trainer(objects(reward=save_model("kin", tiny_classifier())))
    sample = next(each for group in trainer.rollout() for each in group)
    scorer = trainer.rewards.parts["kin"][0].scorer
    before = scorer.values([sample.turns[0]])
    assert trainer.setup["critic"] == "a copy of the reward model"
    assert_close(trainer.critic.values([sample.turns[0]]), before)
    trainer.train_step()
    assert torch.equal(scorer.values([sample.turns[0]]), before)
    assert not torch.allclose(trainer.critic.values([sample.turns[0]]), before)


def test_a_reward_model_with_another_tokenizer_is_no_critic():
    other = tiny_tokenizer()
    other.add_tokens(["Count"])
    stranger = save_model("stranger", tiny_classifier(vocab_size=len(other)), other)
    assert ppo_trainer(objects(reward=stranger)).setup["critic"] == "a head on the policy"


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_a_resume_restores_the_critic_and_the_adaptive_penalty(critic):
    settings = {"critic": critic, "kl_target": 1e-4}
    whole = run_ppo(out="whole", steps=6, **settings)
    run_ppo(out="parts", steps=3, **settings)
    parts = run_ppo(out="parts", steps=6, resume=True, **settings)
    logs = [without_times(read_lines(each.path / "metrics.jsonl")) for each in (whole, parts)]
    assert logs[0] == logs[1]
    assert logs[0][1]["kl_coef"] < 0.05 < logs[0][-1]["kl_coef"]
    assert_close(*(load_file(each.model / "model.safetensors") for each in (whole, parts)), atol=0, rtol=0)


def test_the_pipeline_recipe_chains_its_stages():
    save_model("tiny")
    save_model("mood", tiny_classifier("bert", ("SAD", "GLAD")), tiny_tokenizer(chat=False))
    flags = ["--model", "tiny", "--judge", "mood:GLAD", "--data", write_lines("pairs.jsonl", pairs(40)), "--steps", "1"]
    result = subprocess.run([sys.executable, ROOT / "recipes/pipeline.py", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "judge_glad_rate" in result.stderr.splitlines()[-2]
    assert Path("runs/pipeline/report.html").exists()
    config = json.loads(Path("runs/pipeline/ppo/config.json").read_text())
    assert (config["model"], config["setup"]["critic"]) == ("runs/pipeline/sft", "a copy of the reward model")


@pytest.mark.parametrize("recipe", ["reward_model", "sft", "dpo", "ppo"])
def test_each_recipe_runs_on_the_bundled_pairs(recipe, monkeypatch):
    reward = ["--reward", "finished", "--prompts-per-step", "2"] if recipe == "ppo" else []
    flags = ["--model", save_model("tiny"), "--steps", "1", "--eval-limit", "2", "--out", "run", *reward]
    monkeypatch.setattr(sys, "argv", [recipe, *flags])
    runpy.run_path(ROOT / f"recipes/{recipe}.py", run_name="__main__")
    assert json.loads(Path("run/summary.json").read_text())["after"]["rows"] == 2
