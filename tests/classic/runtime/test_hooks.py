"""Callbacks, trackers, one's own advantage or loss, and what every run ends with, in both packages."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import classic
import rlhf
from benchmarks.tiny import tiny_tokenizer
from classic.core.advantages import group_advantages
from classic.core.policy import clipped_surrogate
from classic.runtime.logging import stopwatch, trackers
from tests.helpers import read_lines
from tests.rlhf.support import SMALL, objects, pairs, save_model, talkative_model


def on_cartpole(algorithm="grpo", settings=(), **hooks):
    small = {"steps": 2500, "eval_episodes": 8, "eval_every": 0}
    return classic.train(classic.configure(algorithm, "CartPole-v1", **small | dict(settings)), **hooks)


def on_text(algorithm="grpo", settings=(), **hooks):
    config = {"grpo": rlhf.GRPOConfig, "ppo": rlhf.PPOConfig}[algorithm](**SMALL | {"kl_coef": 0} | dict(settings))
    return getattr(rlhf, algorithm)(config, **objects() | hooks)


def logged(run, name):
    return [line[name] for line in read_lines(run.path / "metrics.jsonl")]


both = pytest.mark.parametrize("train", [on_cartpole, on_text])


@both
def test_a_callback_sees_every_line_and_can_end_the_run(train):
    seen = []
    assert read_lines(train(callbacks=[seen.append]).path / "metrics.jsonl") == seen

    def enough(line):
        raise rlhf.StopTraining

    run = train(settings={"out": "short"}, callbacks=[enough])
    assert [run.summary["steps"]] == logged(run, "step") == [seen[0]["step"]]
    assert run.model.is_dir()
    assert logged(train(settings={"out": "short", "resume": True}), "loss") == [line["loss"] for line in seen]


@both
def test_your_own_functions_take_the_cores_place(train):
    def clipped(log_ratio, advantages):
        return clipped_surrogate(log_ratio, advantages, 0.2, 0.2)

    same = train(advantages=group_advantages, policy_loss=clipped)
    assert logged(same, "grad_norm") == pytest.approx(logged(train(), "grad_norm"))
    assert set(logged(train(advantages=torch.zeros_like), "grad_norm")) == {0}
    # With no advantage the built-in loss has no gradient, and its work is skipped. This one has.
    assert logged(train(advantages=torch.zeros_like, policy_loss=lambda ratio, _: ratio), "grad_norm")[0] > 0
    assert logged(train("ppo", policy_loss=lambda ratio, _: 0 * ratio + 1000), "loss")[0] > 999


@both
@pytest.mark.parametrize(
    ("algorithm", "hooks", "told"),
    [
        ("ppo", {"advantages": group_advantages}, "ppo takes no `advantages=`"),
        ("grpo", {"advantages": torch.flatten}, "`advantages` returned shape"),
        ("grpo", {"advantages": lambda rewards: rewards * math.inf}, "not finite"),
        ("grpo", {"policy_loss": lambda ratio, _: ratio.mean()}, "unreduced"),
        ("grpo", {"policy_loss": lambda _, advantages: advantages}, "no gradient"),
    ],
)
def test_a_faulty_function_is_named(train, algorithm, hooks, told):
    with pytest.raises(rlhf.UserError, match=told):
        train(algorithm, **hooks)


@both
def test_a_run_is_not_resumed_without_its_function(train):
    train(settings={"out": "run"}, advantages=group_advantages)
    with pytest.raises(rlhf.UserError, match="advantages was group_advantages and is now built in"):
        train(settings={"out": "run", "resume": True})


@both
def test_tensorboard_gets_the_log(train):
    run = train(settings={"log_with": ["tensorboard"]})
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("grad_norm")
    assert [each.step for each in events] == logged(run, "step")
    assert [each.value for each in events] == pytest.approx(logged(run, "grad_norm"))


def test_wandb_gets_the_log(monkeypatch):
    import wandb

    sent = []
    monkeypatch.setenv("WANDB_MODE", "disabled")
    start = wandb.init

    def watched(**arguments):
        sent.append(arguments["config"]["group_size"])
        (started := start(**arguments)).log = lambda metrics, step: sent.append((step, metrics.get("reward")))
        return started

    monkeypatch.setattr(wandb, "init", watched)
    run = on_text(settings={"log_with": ["wandb"]})
    assert sent == [4, (0, None), *zip(logged(run, "step"), logged(run, "reward"), strict=True), (2, None)]


def test_a_tracker_that_is_not_installed_is_named_at_once(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(rlhf.UserError, match="pip install wandb"):
        on_text(settings={"log_with": ["wandb"], "out": "run"})
    assert not Path("run").exists()


@pytest.mark.parametrize("command", ["sft", "dpo", "reward"])
@pytest.mark.parametrize(("lr", "expected"), [(3e-3, "better"), (0, "not distinguishable")])
def test_an_offline_run_ends_with_a_verdict_on_its_own_figure(command, lr, expected, capsys):
    settings = {"sft": rlhf.SFTConfig, "dpo": rlhf.DPOConfig, "reward": rlhf.RewardConfig}[command]
    no_probe = {"probe_rows": 0} if command == "reward" else {}
    given = {
        "model": talkative_model(),
        "tokenizer": tiny_tokenizer(),
        "data": pairs(90)[:60],
        "eval_data": [row | {"reward": "a column of the user's"} for row in pairs(90)[60:]],
    }
    run = getattr(rlhf, command)(settings(lr=lr, lora_rank=0, epochs=2, **no_probe), **given)
    (found,) = run.summary["verdict"]["comparisons"]
    assert found["outcome"] == expected
    for moment in ("before", "after"):
        assert found[moment] == pytest.approx(run.summary[moment][found["figure"]])
    assert capsys.readouterr().err.splitlines()[-1].endswith(run.verdict)
    page = (run.path / "report.html").read_text("utf-8")
    assert ("Before and after" in page, "Calibration" in page) == (command != "reward", command != "sft")


def test_a_rewards_schedule_or_its_drift_does_not_pass_for_progress():
    def verdict_with(reward, lr):
        return on_text(settings={"eval_limit": 10, "lr": lr}, reward=reward, eval_data=pairs(10)).verdict

    calls = itertools.count()
    assert "none changed" in verdict_with(lambda prompts, trainer_state: [trainer_state.global_step] * len(prompts), 1)
    assert "none changed" in verdict_with(lambda prompts: [next(calls) for _ in prompts], 0)
    assert not verdict_with(lambda prompts: [next(calls) for _ in prompts], 1).startswith("Better")


def test_cartpole_ends_with_a_verdict_a_report_and_its_times():
    run = on_cartpole("ppo", {"steps": 6000})
    assert run.verdict.startswith("Better: return")
    assert run.verdict in (run.path / "report.html").read_text("utf-8")
    timing = json.loads((run.path / "progress.json").read_text())["timing"]
    assert timing.keys() == {"start-up", "evaluation", "acting", "updates", "saving"}
    assert on_cartpole(settings={"eval_episodes": 0}).verdict.startswith("Unknown")


def test_each_moment_counts_towards_one_phase(monkeypatch):
    now, watch = [0], stopwatch.Stopwatch()
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: now[0])
    for whole in (False, True):
        with watch(f"outer {whole}", whole=whole):
            now[0] += 1
            with watch("inner"):
                now[0] += 10
            now[0] += 100
        now[0] += 1000
    assert watch.seconds == {"outer False": 101, "inner": 10, "outer True": 111}


def test_the_card_has_the_base_model_data_settings_and_results_but_no_full_path(tmp_path):
    config = rlhf.GRPOConfig(**SMALL | {"eval_limit": 5}, model=save_model(tmp_path / "base"), prompt_suffix="```\n<b>")
    run = rlhf.grpo(config, data=objects()["data"], reward=objects()["reward"])
    card = (run.model / "README.md").read_text("utf-8")
    assert yaml.safe_load(card.split("---")[1]) == {"tags": ["tandem-rl", "grpo"], "library_name": "transformers"}
    assert "- Base model: `base`\n- Data: a Python object" in card
    assert run.verdict in card
    assert json.loads(card.split("```json\n")[1].split("\n```")[0])["prompt_suffix"] == "```\n<b>"
    assert str(tmp_path) not in card
    replaced = rlhf.grpo(replace(config, reward=("gsm8k",)), **objects()).model / "README.md"
    assert "- Base model: a Python object\n- Data: a Python object\n- Reward: `varying`" in replaced.read_text("utf-8")


def test_an_idea_is_judged_against_the_built_in_algorithm_over_seeds():
    def upside_down(rewards):
        return -group_advantages(rewards)

    run = on_cartpole(settings={"seeds": [4], "steps": 15_000}, advantages=upside_down)
    assert run.verdict.startswith("Worse: return")
    assert run.summary["built_in"]["return"] > run.summary["after"]["return"]
    assert "Ranked by held-out return" in (run.path / "report.html").read_text("utf-8")
    alone = on_cartpole(settings={"steps": 6000}, advantages=group_advantages)
    assert alone.summary["after"]["return"] > alone.summary["before"]["return"]
    assert alone.verdict.startswith("Unknown: return")


@both
def test_a_loss_may_ask_for_more(train):
    def with_entropy(log_ratio, advantages, logprobs, old_logprobs, reference_logprobs, entropy, unused=0):
        assert_close(logprobs - old_logprobs, log_ratio)
        assert reference_logprobs.shape == log_ratio.shape
        return -entropy

    assert logged(train(policy_loss=with_entropy), "grad_norm")[0] > 0
    with pytest.raises(rlhf.UserError, match=r"asks for `weather`. This trainer offers: logprobs"):
        train(policy_loss=lambda log_ratio, advantages, weather: log_ratio)


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_a_loss_sees_stock_entropies_and_the_ends_of_sequences(family):
    model, seen = talkative_model(family), []

    def watched(log_ratio, advantages, entropy, lengths):
        seen.extend(entropy.split(lengths.tolist()))
        return log_ratio

    on_text(settings={"steps": 1, "temperature": 0.5}, model=model, policy_loss=watched, data=[{"prompt": "Hi"}])
    logits = model(torch.tensor([tiny_tokenizer().encode("u:Hi</s>a:")])).logits[0, -1]
    expected = torch.distributions.Categorical(logits=logits / 0.5).entropy().item()
    assert [each[0].item() for each in seen] == pytest.approx([expected] * 12, abs=1e-4)


def test_a_callback_may_ask_for_the_model_and_the_samples():
    seen = []

    def look(metrics, model, tokenizer, samples):
        inputs = tokenizer("Hi", return_tensors="pt")
        seen.append((samples, model.generate(**inputs, max_new_tokens=3, do_sample=False)))

    run = on_text(callbacks=[look])
    exported = AutoModelForCausalLM.from_pretrained(run.model)
    assert seen[-1][1].equal(exported.generate(**tiny_tokenizer()("Hi", return_tensors="pt"), max_new_tokens=3))
    assert [{"step": 2} | row for row in seen[-1][0]] == read_lines(run.path / "samples.jsonl")[12:]
    on_cartpole(callbacks=[lambda metrics, model: seen.append(model([0.0] * 4))])
    assert seen[-1] in (0, 1)
