"""A small job for each trainer, as its command line, and what it means for two runs to be the same."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.helpers import read_lines, without_times, write_lines
from tests.rlhf.support import pairs, save_model, tiny_classifier

REWARDS = """
import random, zlib
import numpy, torch

def varying(completion_ids, **_):
    return [zlib.crc32(str(tokens).encode()) / 2**32 for tokens in completion_ids]

def noisy(completions, **_):
    return [random.random() + numpy.random.rand() + torch.rand(()).item() for _ in completions]

class Game:
    def reset(self, seed):
        return str(seed % 10), {}

    def step(self, text):
        return str(random.randrange(100)), len(set(text)) / 6, random.random() < 0.2, random.random() < 0.2, {}

def only_one_prompt(prompts, completion_ids, **_):
    return [score * (prompt == prompts[0] == "Item 3") for prompt, score in zip(prompts, varying(completion_ids))]
"""
_SHARED = ["--model", "tiny", "--data", "pairs.jsonl", "--lr", 0.003]
_ONLINE = [*_SHARED, "--reward", "rewards.py:varying", "--prompts-per-step", 3, "--max-new-tokens", 6]
_OFFLINE = [*_SHARED, "--batch-size", 5]
RLHF = {
    "grpo": ["rlhf", "grpo", *_ONLINE, "--group-size", 3],
    "ppo": ["rlhf", "ppo", *_ONLINE, "--kl-target", 0.01],
    "reward": ["rlhf", "reward", *_OFFLINE],
    "sft": ["rlhf", "sft", *_OFFLINE],
    "dpo": ["rlhf", "dpo", *_OFFLINE],
}
_EPISODES = ["--model", "tiny", "--env", "rewards.py:Game", "--lr", 0.003, "--prompts-per-step", 3]
_EPISODES += ["--max-new-tokens", 6, "--max-turns", 4, "--eval-limit", 4]
EPISODES = {"grpo": ["rlhf", "grpo", *_EPISODES, "--group-size", 3], "ppo": ["rlhf", "ppo", *_EPISODES]}


def write_inputs():
    save_model("tiny")
    save_model("scorer", tiny_classifier())
    write_lines("pairs.jsonl", pairs(24))
    Path("rewards.py").write_text(REWARDS)


def weights(run):
    files = sorted(Path(run).glob("model/*.safetensors"))
    assert files
    return {file.name: load_file(file) for file in files}


def metrics(run):
    return without_times(read_lines(f"{run}/metrics.jsonl"))


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def last_checkpoint(run):
    return torch.load(max(Path(run).glob("checkpoints/step-*.pt")), weights_only=True)


def assert_identical(run, other):
    assert_close(weights(run), weights(other), atol=0, rtol=0)
    assert metrics(run) == metrics(other)
    for log in Path(other).glob("**/*.jsonl"):
        assert log.name == "metrics.jsonl" or Path(run, log.relative_to(other)).read_bytes() == log.read_bytes()
    assert summary(run) | {"seconds": 0} == summary(other) | {"seconds": 0}
