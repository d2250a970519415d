"""Rewards that fork, fail, exit or hang, and terminals that go away."""

import os
import signal
from pathlib import Path

import pytest

from classic.runtime.system import signals
from rlhf.cli import main
from tests.helpers import refusal
from tests.survival.jobs import REWARDS, RLHF, assert_identical, metrics, summary
from tests.survival.processes import Child, command, ranks

JOB = [*RLHF["grpo"], "--steps", 6, "--resume", "--out"]
TROUBLED = """
import asyncio, multiprocessing, os, sys, time
usual = varying

{kind} varying(completion_ids, trainer_state, log_metric):
    if trainer_state.global_step == {step} and os.path.exists("trouble") and os.environ.get("RANK") != "0":
        with open("calls", "a") as calls:
            calls.write(".")
        {trouble}
    return usual(completion_ids)
"""


def make_trouble(trouble, kind="def", step=4):
    Path("rewards.py").write_text(REWARDS + TROUBLED.format(trouble=trouble, kind=kind, step=step))
    Path("trouble").touch()


def assert_resumes_from_step_four(capsys):
    Path("trouble").unlink()
    command([*JOB, "run"])
    assert "Resuming from step 4" in capsys.readouterr().err
    command([*JOB, "whole"])
    assert_identical("run", "whole")


@pytest.mark.parametrize(("trouble", "kind"), [("1 / 0", "def"), ("sys.exit()", "def"), ("sys.exit()", "async def")])
def test_a_reward_that_fails_costs_no_whole_step(trouble, kind, capsys):
    make_trouble(trouble, kind)
    assert "varying failed on pairs.jsonl, line" in refusal(main, [*JOB[1:], "run"], capsys)
    assert len(Path("calls").read_text()) <= 5  # of 9 completions
    assert_resumes_from_step_four(capsys)


def test_a_reward_that_fails_in_one_process_is_saved_by_all(capsys):
    make_trouble("1 / 0")
    assert [child.wait() for child in ranks(command, [*JOB, "run", "--fsdp"])] == [2, 2]
    assert [file.name for file in Path("run/checkpoints").iterdir()] == ["step-000000004.pt"]


def impatiently(words):
    signals.SECONDS_FOR_USER_CODE = 0.2
    command(words)


@pytest.mark.parametrize(
    ("trouble", "kind", "number"),
    [("time.sleep(999)", "def", signal.SIGTERM), ("await asyncio.sleep(999)", "async def", signal.SIGHUP)],
)
def test_a_signal_stops_a_reward_that_hangs(trouble, kind, number, capsys):
    make_trouble(trouble, kind)
    child = Child(impatiently, [*JOB, "run"])
    assert child.run_until(Path("calls").exists)
    child.signal(number)
    assert child.wait() == 128 + number
    assert_resumes_from_step_four(capsys)


def allowed_to_fork(words):
    import multiprocessing

    multiprocessing.current_process().daemon = False
    command(words)


def test_a_reward_may_use_a_pool_of_processes():
    trouble = "with multiprocessing.get_context('fork').Pool(2) as pool: pool.map(len, completion_ids)"
    make_trouble(trouble, step="trainer_state.global_step")
    Child(allowed_to_fork, [*JOB, "run", "--steps", 100, "--max-new-tokens", 1]).succeed()
    assert summary("run")["steps"] == 100


def with_nobody_reading(words):
    read_end, write_end = os.pipe()
    os.close(read_end)
    for stream in (1, 2):
        os.dup2(write_end, stream)
    command(words)


def test_a_closed_pipe_does_not_end_a_run():
    Child(with_nobody_reading, [*JOB, "run"]).succeed()
    assert summary("run")["steps"] == 6


def test_a_reward_cannot_overwrite_our_figures():
    make_trouble("log_metric('step', 99); log_metric('kl', 98); log_metric('mine', 97)", step=0)
    command([*JOB, "run"])
    expected = {"step": 1, "kl": 0, "logged/step": 99, "logged/kl": 98, "mine": 97}
    assert {name: metrics("run")[0][name] for name in expected} == pytest.approx(expected, abs=1e-6)
