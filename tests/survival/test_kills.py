"""Real processes, stopped by real signals, end as if nothing had happened."""

import itertools
import os
import random
import signal
import time
from pathlib import Path

import pytest

from tests.survival.jobs import EPISODES, RLHF, assert_identical
from tests.survival.processes import Child, command, ranks, succeed

KILLS = int(os.environ.get("KILLS", "2"))
_EVERY = ["--steps", 9, "--save-every", 2, "--eval-every", 3]
_CLASSIC = ["--eval-episodes", 2, "--hidden", 16, 16, "--normalise-observations", "--normalise-rewards"]
_REPLAY = [*_CLASSIC, "--steps", 900, "--warm-up", 100, "--save-every", 130, "--eval-every", 450, "--batch-size", 16]
_ROLLOUTS = [*_CLASSIC, "--steps", 3000, "--save-every", 500, "--eval-every", 1500, "--horizon", 30, "--epochs", 2]
JOBS = {
    "rlhf-grpo": [*RLHF["grpo"], *_EVERY, "--reward", "rewards.py:noisy", "--passes", 2],
    "rlhf-ppo": [*RLHF["ppo"], *_EVERY, "--reward", "scorer", "--minibatches", 2],
    "rlhf-grpo-fp16": [*RLHF["grpo"], *_EVERY, "--dtype", "float16", "--lora-rank", 0],
    "rlhf-episodes": [*EPISODES["grpo"], *_EVERY, "--dtype", "bfloat16"],
    "rlhf-reward": [*RLHF["reward"], *_EVERY],
    "rlhf-sft": [*RLHF["sft"], *_EVERY, "--lora-rank", 0],
    "rlhf-dpo": [*RLHF["dpo"], *_EVERY],
    "ppo-cartpole": ["classic", "train", "ppo", "--env", "CartPole-v1", *_ROLLOUTS],
    "ppo-pendulum": ["classic", "train", "ppo", "--env", "Pendulum-v1", *_ROLLOUTS],
    "dqn-cartpole": ["classic", "train", "dqn", "--env", "CartPole-v1", *_REPLAY],
    "dqn-acrobot": ["classic", "train", "dqn", "--env", "Acrobot-v1", "--max-episode-steps", 70, *_REPLAY],
    "sac-pendulum": ["classic", "train", "sac", "--env", "Pendulum-v1", *_REPLAY],
}


def being_saved(run):
    return any(Path(run).glob("checkpoints/.*.partial"))


def has_logged(run):
    return Path(run, "metrics.jsonl").exists


def timed(words):
    started = time.monotonic()
    Child(command, words).succeed()
    return time.monotonic() - started


@pytest.mark.parametrize("job", JOBS)
def test_kill_9_at_random_moments_changes_nothing(job):
    Child(int).succeed()  # so that the time below is the run's, and not the fork server's
    whole_time = timed([*JOBS[job], "--out", "whole"])
    draws, kills, kills_in_a_save = random.Random(job), 0, 0
    for run in (f"killed-{number}" for number in itertools.count()):
        words = [*JOBS[job], "--out", run, "--resume"]
        while kills < KILLS and not Path(run, "summary.json").exists():
            for stale in Path(run).glob("checkpoints/.*.partial"):
                stale.rename(stale.with_name(".left-by-a-kill"))
            child = Child(command, words)
            moment = time.monotonic() + draws.uniform(0, whole_time)
            aims_at_a_save = kills_in_a_save * 3 <= kills
            if child.run_until(lambda: time.monotonic() > moment and (not aims_at_a_save or being_saved(run))):  # noqa: B023
                child.process.kill()
            assert child.wait() in (0, -signal.SIGKILL), child.output
            kills += child.wait() != 0
            kills_in_a_save += being_saved(run)
        Child(command, words).succeed()
        assert_identical(run, "whole")
        if kills >= KILLS:
            break
    print(f"{job}: {kills} kills, {kills_in_a_save} of them in a save")


@pytest.mark.parametrize(("job", "number"), [("rlhf-ppo", signal.SIGTERM), ("dqn-cartpole", signal.SIGINT)])
def test_a_signal_saves_then_exits(job, number):
    words = [*JOBS[job], "--save-every", 0, "--steps", 4000 if "dqn" in job else 20]
    whole, child = Child(command, [*words, "--out", "whole"]), Child(command, [*words, "--out", "run"])
    assert child.run_until(has_logged("run"))
    child.signal(number)
    assert child.wait() == 128 + number
    assert "Saved step" in child.output
    succeed([whole, Child(command, [*words, "--out", "run", "--resume"])])
    assert_identical("run", "whole")


@pytest.mark.parametrize("flags", [[], ["--fsdp"]])
def test_a_signal_to_one_process_stops_both_and_they_resume_exactly(flags):
    words = [*JOBS["rlhf-ppo"], *flags]
    succeed(ranks(command, [*words, "--out", "whole"]))
    first, second = ranks(command, [*words, "--out", "run"])
    assert second.run_until(has_logged("run"))
    second.signal(signal.SIGTERM)
    assert first.wait() == second.wait() == 128 + signal.SIGTERM
    succeed(ranks(command, [*words, "--out", "run", "--resume"]))
    assert_identical("run", "whole")


def test_a_second_run_cannot_write_to_a_folder_in_use():
    words = [*RLHF["sft"], "--steps", 10**6, "--out", "run", "--resume"]
    first = Child(command, words)
    assert first.run_until(has_logged("run"))
    second = Child(command, words)
    assert second.wait() == 2
    assert "Another run is writing" in second.output
    first.process.kill()
