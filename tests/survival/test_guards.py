"""Trouble in a run is skipped or stopped, and told in plain words."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from classic.optimiser import Adam
from classic.runtime.errors import Diverged
from classic.runtime.run.checkpoints import Checkpoints
from rlhf.training.optimizer import Optimizer
from tests.rlhf.support import objects, run_grpo, talkative_model, tiny_model
from tests.survival.jobs import RLHF, last_checkpoint, metrics, summary
from tests.survival.processes import command


def poison(monkeypatch, updates):
    step, count = Optimizer.step, iter(range(1, 100))

    def poisoned(optimizer, lr):
        if next(count) in updates:
            next(iter(optimizer.gradients().values())).fill_(torch.nan)
        return step(optimizer, lr)

    monkeypatch.setattr(Optimizer, "step", poisoned)


def test_one_bad_step_is_skipped_and_reported(monkeypatch, capsys):
    poison(monkeypatch, {2})
    command([*RLHF["sft"], "--steps", 3, "--out", "run"])
    assert "this update is skipped" in capsys.readouterr().err
    assert [line["grad_norm"] is None for line in metrics("run")] == [False, True, False]
    assert summary("run")["after"]["loss"] < summary("run")["before"]["loss"]


def test_repeated_bad_steps_stop_the_run_and_leave_the_last_good_checkpoints(monkeypatch, capsys):
    command([*RLHF["sft"], "--steps", 2, "--out", "good"])
    poison(monkeypatch, {3, 4, 5})
    with pytest.raises(SystemExit, match="1"):
        command([*RLHF["sft"], "--save-every", 1, "--out", "run"])
    assert "3 gradients in a row were not finite" in capsys.readouterr().err
    assert Checkpoints(Path("run/checkpoints")).steps() == [1, 2]
    assert_close(last_checkpoint("run")["trainer"], last_checkpoint("good")["trainer"], atol=0, rtol=0)


def test_weights_that_are_not_finite_are_never_saved():
    with pytest.raises(Diverged, match="weights are not finite"):
        Checkpoints(Path("checkpoints")).save(1, {"trainer": {"weight": torch.tensor([1, torch.inf])}}, None)
    assert not Path("checkpoints").exists()


def test_classic_skips_a_bad_step_too_and_stops_at_the_third():
    layer = nn.Linear(2, 1)
    optimiser, before = Adam(layer), layer.weight.detach().clone()
    for _ in range(2):
        optimiser.minimise(layer(torch.full([1, 2], torch.inf)), 0.1)
    assert torch.equal(layer.weight, before)
    with pytest.raises(Diverged):
        optimiser.minimise(layer(torch.full([1, 2], torch.inf)), 0.1)


def test_a_healthy_run_has_no_warnings():
    assert run_grpo(steps=6, max_new_tokens=40, lr=1e-4).summary["warnings"] == []


def constant(completions):
    return [0.35] * len(completions)


@pytest.mark.parametrize(
    ("given", "settings", "told"),
    [
        (objects(reward=constant), {"max_new_tokens": 40}, ("no learning signal", "--temperature")),
        (objects(tiny_model()), {"lr": 1e-4}, ("were cut off at 9 tokens", "--max-new-tokens")),
        (objects(talkative_model(initializer_range=0.5)), {"lr": 1.0, "kl_coef": 0}, ("has risen to", "--kl-coef")),
    ],
)
def test_trouble_is_told_once_with_the_setting_to_change(given, settings, told, capsys):
    warnings = run_grpo(given, steps=7, **settings).summary["warnings"]
    assert capsys.readouterr().err.count(told[0]) == 1
    assert any(told[0] in warning and told[1] in warning for warning in warnings)


def test_ppo_and_classic_also_notice_that_there_is_no_signal():
    Path("same.py").write_text("def reward(completions): return [0.35] * len(completions)")
    words = [word if word != "rewards.py:varying" else "same.py:reward" for word in RLHF["ppo"]]
    command([*words, "--steps", 2, "--out", "ppo"])
    assert "no learning signal" in summary("ppo")["warnings"][0]
    command(["classic", "train", "a2c", "--env", "MountainCar-v0", "--steps", 6000, "--eval-every", 0, "--out", "car"])
    assert "has returned -200" in summary("car")["warnings"][0]
