"""Running out of memory costs time and nothing else, and memory follows the work."""

import gc
import tracemalloc

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from classic.runtime.errors import RunStopped
from rlhf.model import hardware
from rlhf.model.network import Network
from rlhf.rollout.engine.store import KVStore
from tests.helpers import read_lines
from tests.rlhf.support import grpo_trainer, objects
from tests.survival.jobs import RLHF, metrics, weights
from tests.survival.processes import command

STEADY = ["--steps", 2, "--adam-eps", 0.01, "--dtype", "float32"]


def run_out(*_):
    torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error


def fail_when(monkeypatch, too_large):
    """In the middle of the backward pass, when the output layer's gradient has already been added."""
    run = Network.run

    def failing(network, tokens, *rest):
        hidden = run(network, tokens, *rest)
        if hidden.requires_grad and too_large(network, tokens):
            hidden.register_hook(run_out)
        return hidden

    monkeypatch.setattr(Network, "run", failing)


def assert_same_result(run, other):
    assert_close(weights(run), weights(other), atol=1e-5, rtol=0)
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in metrics(run)] == pytest.approx([line[name] for line in metrics(other)], abs=1e-4)


@pytest.mark.parametrize("job", RLHF)
def test_an_update_is_retried_in_smaller_micro_batches(job, monkeypatch, capsys):
    words = [*RLHF[job], *STEADY, "--lora-rank", 0, "--out"]
    command([*words, "roomy"])
    fail_when(monkeypatch, lambda _, tokens: len(tokens) > 28)
    command([*words, "tight"])
    assert "trying again with micro-batches of" in capsys.readouterr().err
    assert_same_result("tight", "roomy")


def test_activation_checkpointing_is_the_last_resort(monkeypatch, capsys):
    command([*RLHF["dpo"], *STEADY, "--out", "roomy"])
    fail_when(monkeypatch, lambda network, _: not network.recomputes)
    command([*RLHF["dpo"], *STEADY, "--out", "tight"])
    assert "trying again with activation checkpointing" in capsys.readouterr().err
    assert_same_result("tight", "roomy")


def test_activation_checkpointing_is_chosen_when_one_sequence_would_not_fit(monkeypatch):
    trainer = grpo_trainer()
    trainer.train_step()
    assert not trainer.network.recomputes
    monkeypatch.setattr(hardware, "spare_bytes", lambda _: 100_000)
    trainer.train_step()
    assert trainer.network.recomputes


def test_when_nothing_helps_the_run_says_what_to_change(monkeypatch):
    fail_when(monkeypatch, lambda *_: True)
    with pytest.raises(RunStopped, match="`max_new_tokens`"):
        grpo_trainer().train_step()


def test_a_rollout_is_retried_with_fewer_rows(monkeypatch, capsys):
    command([*RLHF["grpo"], *STEADY, "--out", "roomy"])
    layer = KVStore.layer
    monkeypatch.setattr(KVStore, "layer", lambda store, *rest: run_out() if store.rows > 2 else layer(store, *rest))
    command([*RLHF["grpo"], *STEADY, "--out", "tight"])
    assert "2 replies decoded at a time" in capsys.readouterr().err
    assert read_lines("tight/samples.jsonl") == read_lines("roomy/samples.jsonl")
    assert_same_result("tight", "roomy")


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(hardware, "_CONTAINER_LIMITS", [limit])
    limit.write_text("max\n")
    assert hardware.total_bytes(torch.device("cpu")) > 10**9
    limit.write_text("1000000\n")
    assert hardware.total_bytes(torch.device("cpu")) == 10**6


def test_steps_leave_nothing_behind():
    trainer = grpo_trainer(max_new_tokens=3)

    def held_after(steps):
        for _ in range(steps):
            trainer.train_step()
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects()), tracemalloc.get_traced_memory()[0]

    held_after(3)
    tracemalloc.start()
    (tensors, size), (later_tensors, later_size) = held_after(10), held_after(20)
    tracemalloc.stop()
    assert later_tensors == tensors
    assert later_size - size < 100_000


def test_a_prompt_is_computed_once_however_large_its_group():
    def operations(group_size):
        trainer = grpo_trainer(objects(data=[{"prompt": "word " * 80}]), prompts_per_step=1, group_size=group_size)
        with FlopCounterMode(display=False) as counter:
            trainer.train_step()
        return counter.get_total_flops()

    assert operations(20) < 1.5 * operations(2)
