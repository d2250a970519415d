import json
import random
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import classic
from classic.cli import main
from classic.config import CONFIGS
from classic.runtime.statistics import bootstrap_interval, interquartile_mean
from classic.validation import CHECKS, Check, Verdict
from tests.classic.support import Counter, train, trainer_for
from tests.helpers import ROOT, read_lines, refusal, without_times

PPO = ["train", "ppo", "--env", "CartPole-v1", "--steps", "3000"]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def test_train_then_eval_with_a_gif(capsys):
    main([*PPO, "--out", "run"])
    lines = read_lines("run/metrics.jsonl")
    assert {"step", "seconds", "loss", "grad_norm", "return", "kl"} <= lines[0].keys()
    assert lines[-1]["step"] == summary("run")["steps"] >= 3000
    main(["eval", "run", "--episodes", "70", "--gif", "play.gif"])
    result = json.loads(capsys.readouterr().out)
    assert result["episodes"] == 70
    assert result["return"] > summary("run")["before"]["return"]
    assert Image.open("play.gif").n_frames > 20


def test_the_seed_decides_the_run_and_evaluation_does_not_disturb_it():
    main([*PPO, "--out", "first"])
    main(["train", "ppo", "--config", "first/config.json", "--out", "again", "--eval-every", "1000"])
    main([*PPO, "--out", "other", "--seed", "1"])
    first, again, other = (without_times(read_lines(f"{run}/metrics.jsonl")) for run in ("first", "again", "other"))
    assert first == [{name: line[name] for name in first[0]} for line in again] != other


def test_the_best_policy_is_the_one_saved(monkeypatch):
    scores, seen = iter([1, 9, 3, 3]), []

    def play(policy, *_):
        seen.append({name: each.clone() for name, each in policy.state_dict().items()})
        return [next(scores)]

    monkeypatch.setattr("classic.trainer.play", play)
    run = train("ppo", Counter, steps=3000, eval_every=1000)
    assert run.summary["after"]["policy_step"] == 2048
    assert_close(classic.load(run.path, env=Counter).state_dict(), seen[1])


@pytest.mark.parametrize("algorithm", CONFIGS)
def test_a_checkpoint_continues_exactly(algorithm, capsys):
    env = "Pendulum-v1" if algorithm in ("ddpg", "td3", "svg", "sac") else "CartPole-v1"
    settings = {"steps": 10**4, "save_every": 45, "normalise_rewards": True}
    settings |= {"warm_up": 10} if hasattr(CONFIGS[algorithm], "warm_up") else {}
    first, resumed = (trainer_for(algorithm, env, seed=seed, **settings) for seed in (0, 1))
    first.train_step()
    torch.save(first.state_dict(), "state.pt")
    resumed.load_state_dict(torch.load("state.pt", weights_only=True))
    resumed.step = first.step
    assert [resumed.train_step() for _ in range(2)] == [first.train_step() for _ in range(2)]
    assert_close(resumed.algorithm.policy.state_dict(), first.algorithm.policy.state_dict(), atol=0, rtol=0)
    assert "new episodes" not in capsys.readouterr().err


class Unrepeatable(Counter):
    def step(self, action):
        observation, *rest = super().step(action)
        return np.float32(observation * random.random()), *rest


def test_an_environment_that_cannot_be_restored_starts_a_new_episode_and_says_so(capsys):
    train("dqn", Unrepeatable, steps=20, warm_up=5, num_envs=1, out="run")
    train("dqn", Unrepeatable, steps=40, warm_up=5, num_envs=1, out="run", resume=True)
    assert "The state of Unrepeatable cannot be restored, so new episodes start here" in capsys.readouterr().err


def test_resume_continues_and_an_earlier_run_is_safe(capsys):
    main([*PPO, "--out", "run"])
    before = read_lines("run/metrics.jsonl")
    assert "--resume" in refusal(main, [*PPO, "--out", "run"], capsys)
    main([*PPO, "--out", "run", "--resume", "--steps", "5000"])
    assert read_lines("run/metrics.jsonl")[: len(before)] == before
    assert summary("run")["steps"] >= 5000


def test_several_seeds():
    main([*PPO, "--seeds", "3", "--seed", "5", "--out", "runs"])
    returns = [summary(f"runs/seed-{seed}")["after"]["return"] for seed in (5, 6, 7)]
    after = summary("runs")["after"]
    assert after["return"] == pytest.approx(np.mean(returns))
    assert min(returns) <= after["interval"][0] < after["return"] < after["interval"][1] <= max(returns)
    assert returns[1] == train("ppo", steps=3000, seed=6).summary["after"]["return"]


def test_the_interquartile_mean_ignores_the_extremes():
    assert interquartile_mean(np.array([1000, 3, 2, -50, 4])) == 3
    assert bootstrap_interval([7, 7, 7], interquartile_mean) == (7, 7)


def test_an_environment_from_the_users_module(monkeypatch, tmp_path):
    Path("my_envs.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'tests.classic.support:Counter')\n")
    monkeypatch.syspath_prepend(tmp_path)
    main(["train", "a2c", "--env", "my_envs:Mine-v0", "--steps", "100", "--out", "run"])
    assert summary("run")["after"]["return"] == 3


def needs_box2d():
    raise gymnasium.error.DependencyNotInstalled("Box2D is not installed")


def poisoned(part):
    if part == "reward":
        return gymnasium.wrappers.TransformReward(Counter(), lambda _: np.nan)
    return gymnasium.wrappers.TransformObservation(Counter(), lambda count: np.where(count == 2, np.nan, count), None)


gymnasium.register("NeedsBox2D-v0", needs_box2d)
gymnasium.register("Poisoned-v0", poisoned, disable_env_checker=True)


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ("train dqn --env Pendulum-v1", "dqn needs discrete actions, but Pendulum-v1 has Box"),
        ("train sac --env CartPole-v1", "These would work: td sarsa q-learning dqn"),
        ("train sarsa --env CartPole-v1 --approximator table", "--approximator linear or network"),
        ("train ppo --env CartPol-v1", "Did you mean: `CartPole`"),
        ("train ppo --env absent:Thing-v0", "No module named 'absent'"),
        ("train ppo --env NeedsBox2D-v0", 'pip install ".[box2d]"'),
        ('train ppo --env Poisoned-v0 --env-kwargs {"part":"reward"}', "gave a reward that is NaN"),
        (
            'train dqn --env Poisoned-v0 --env-kwargs {"part":"observation"}',
            "gave an observation that is NaN",
        ),
        ("train ppo --env CartPole-v1 --env-kwargs 3", "JSON object"),
        ("train ppo --env CartPole-v1 --device abacus", "--device abacus"),
        ("train ppo", "Give --env"),
        ("train pppo --env CartPole-v1", "no algorithm 'pppo'"),
        ("train grpo --env CartPole-v1 --group-size 1", "--group-size is 1"),
        ("eval nowhere", "not a run folder"),
        ("validate dqn --env Pendulum-v1", "nothing to check"),
    ],
)
def test_a_mistake_is_named(args, told, capsys):
    assert told in refusal(main, args.split(), capsys)


def test_a_policy_is_not_played_on_an_environment_that_it_does_not_fit(capsys):
    main([*PPO, "--out", "run"])
    assert "takes 4 features" in refusal(main, ["eval", "run", "--env", "Acrobot-v1"], capsys)


def test_four_seeds_in_five_must_pass():
    check = Check("ppo", "CartPole-v1", 475)
    assert Verdict(check, [500, 500, 475, 500, 9], 1).passed
    assert not Verdict(check, [500, 500, 474, 500, 9], 1).passed


def test_validate_exits_with_1_on_a_fail(monkeypatch, capsys):
    monkeypatch.setattr("classic.validation.CHECKS", [*CHECKS, Check("a2c", "CartPole-v1", 501)])
    with pytest.raises(SystemExit, match="1"):
        main(["validate", "a2c", "--seeds", "1"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["pass", "FAIL"]


@pytest.mark.parametrize(
    ("broken", "failing"),
    [
        (None, []),
        ("runtime.overrides.clipped_surrogate", ["PPO"]),
        ("runtime.overrides.group_advantages", ["GRPO"]),
        ("algorithms.grpo.kl_penalty", ["KL penalty"]),
    ],
)
def test_the_recipe_fails_when_a_cores_sign_is_flipped(broken, failing, monkeypatch):
    recipe = runpy.run_path(ROOT / "recipes/validate_cartpole.py")
    if broken:
        module, name = broken.rsplit(".", 1)
        module = sys.modules[f"classic.{module}"]
        core = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **options: -core(*args, **options))
    checks = {name: check for name, check in recipe["CHECKS"].items() if name in failing or not broken}
    assert [name for name, check in checks.items() if not check(0)[0]] == failing
