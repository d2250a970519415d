"""Two real CPU processes against one, with whole models and with FSDP2."""

import atexit
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from rlhf.model.sharding import full_tensor
from rlhf.training.loss_scale import LossScale
from rlhf.training.optimizer import Optimizer
from tests.helpers import ROOT, read_lines
from tests.rlhf.support import save_model, talkative_model, tiny_classifier
from tests.survival.jobs import EPISODES, RLHF, last_checkpoint, metrics, summary, weights
from tests.survival.processes import LOOPBACK, Child, command, free_port, ranks, succeed

# A large epsilon keeps Adam from blowing rounding up. With these micro-batches the processes' counts differ.
STEADY = ["--steps", 2, "--adam-eps", 0.01, "--max-grad-norm", 0.5, "--micro-batch-tokens", 40, "--dtype", "float32"]
FULL = ["--lora-rank", 0]
CASES = {
    **{f"{name}-lora": words for name, words in RLHF.items()},
    **{f"{name}-full": [*words, *FULL] for name, words in RLHF.items()},
    "grpo-idle-process": [*RLHF["grpo"], "--prompts-per-step", 1, "--group-size", 2, "--minibatches", 2],
    "grpo-recomputing": [*RLHF["grpo"], "--activation-checkpointing", "--passes", 2, "--eval-every", 1],
    "grpo-tied-embeddings": [*RLHF["grpo"], "--model", "gpt2", *FULL],
    "ppo-episodes": EPISODES["ppo"],
    "grpo-episodes-idle-process": [*EPISODES["grpo"], "--prompts-per-step", 1],
    "ppo-separate-critic": [*RLHF["ppo"], "--reward", "scorer", *FULL],
    "ppo-stock-path": [*RLHF["ppo"], "--model", "bloom", *FULL],
    "reward-encoder": [*RLHF["reward"], "--model", "bert"],
    "sft-idle-process": [*RLHF["sft"], "--batch-size", 1],
}


def watched(words, out):
    """Run the command, and keep each update's gradient and this process's share of the weights after it."""
    seen, step = [], Optimizer.step

    def watched_step(optimizer, lr):
        gradients = {name: full_tensor(each).clone() for name, each in optimizer.gradients().items()}
        for gradient in () if optimizer.distributed.shards else gradients.values():
            optimizer.distributed.all_reduce(gradient)
        norm = step(optimizer, lr)
        held = {
            name: each.to_local() if isinstance(each, DTensor) else each for name, each in optimizer.weights.items()
        }
        seen.append({"gradients": gradients, "held": {name: each.detach().clone() for name, each in held.items()}})
        return norm

    Optimizer.step = watched_step
    command([*words, "--out", out])
    Optimizer.step = step
    torch.save(seen, f"{out}-{os.environ.get('RANK', 0)}.pt")


def whole_then_sharded(words):
    watched(words, "ddp")
    watched([*words, "--fsdp"], "fsdp")


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_gradient_of_one(case):
    for family in ("gpt2", "bloom"):
        save_model(family, talkative_model(family))
    save_model("bert", tiny_classifier("bert"))
    words = [*CASES[case], *STEADY]
    pair = ranks(whole_then_sharded, words)
    watched(words, "one")
    succeed(pair)

    alone = torch.load("one-0.pt")
    assert any(gradient.any() for gradient in alone[-1]["gradients"].values())
    for run in ("ddp", "fsdp"):
        assert summary(run)["world_size"] == 2
        for expected, first, second in zip(alone, torch.load(f"{run}-0.pt"), torch.load(f"{run}-1.pt"), strict=True):
            assert_close(first["gradients"], expected["gradients"], atol=2e-5, rtol=1e-3)
            if run == "ddp":
                assert_close(first["held"], second["held"], atol=0, rtol=0)
            else:  # the two halves make one weight, and so neither holds all of it
                joined = {name: torch.cat([half, second["held"][name]]) for name, half in first["held"].items()}
                assert_close(joined, expected["held"], atol=2e-5, rtol=0)
        assert_close(weights(run), weights("one"), atol=2e-5, rtol=0)
        assert summary(run)["after"] == pytest.approx(summary("one")["after"], abs=1e-3)
        if Path("one/samples.jsonl").exists():  # so the processes drew neither the same samples nor other ones
            texts = [[row["completion"] for row in read_lines(f"{each}/samples.jsonl")] for each in (run, "one")]
            assert texts[0] == texts[1]


@pytest.mark.parametrize("layout", ["--fsdp", "--no-fsdp"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_two_processes_give_the_gradient_of_one_in_half_precision(dtype, tolerance, layout):
    """In fp16 this loss overflows at the first scale, so the processes must also agree to repeat the update."""
    save_model("half", talkative_model(initializer_range=0.05).bfloat16())
    words = [*RLHF["dpo"], *STEADY, "--model", "half", "--beta", 1000, "--steps", 1, "--dtype", dtype]
    pair = ranks(watched_as_two, [*words, layout])
    watched([*words, "--dtype", "float32"], "one")
    succeed(pair)
    expected, found = (
        torch.cat([each.flatten() for each in torch.load(f"{run}-0.pt")[0]["gradients"].values()])
        for run in ("one", "two")
    )
    assert (found - expected).norm() < tolerance * expected.norm()
    if dtype == "float16":
        assert last_checkpoint("two")["trainer"]["learner"]["loss_scale"]["factor"] < LossScale().factor


def watched_as_two(words):
    watched(words, "two")


def test_a_run_resumes_on_other_numbers_of_processes_sharded_or_not():
    words = [*RLHF["ppo"], *STEADY, *FULL, "--resume", "--out"]
    command([*words, "whole", "--steps", 4])
    succeed(ranks(command, [*words, "run", "--steps", 1, "--fsdp"]))
    command([*words, "run", "--steps", 2])
    succeed(ranks(command, [*words, "run", "--steps", 3, "--fsdp"], count=3))
    succeed(ranks(command, [*words, "run", "--steps", 4]))
    assert_close(weights("run"), weights("whole"), atol=2e-5, rtol=0)
    assert_close(last_checkpoint("run")["trainer"], last_checkpoint("whole")["trainer"], atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("flags", [[], ["--fsdp"]])
def test_no_process_hangs_when_few_or_no_groups_are_useful(flags):
    sparse = [word if word != "rewards.py:varying" else "rewards.py:only_one_prompt" for word in RLHF["grpo"]]
    one_epoch = ["--prompts-per-step", 2, "--steps", 12, "--eval-limit", 0]
    succeed(ranks(command, [*sparse, *flags, *one_epoch, "--kl-coef", 0, "--out", "run"]))
    assert {line["groups_with_signal"] for line in metrics("run")} == {0, 0.5}


@pytest.mark.parametrize(("victim", "flags"), [(0, []), (1, ["--fsdp"])])
def test_when_one_process_dies_the_other_exits_with_an_error(victim, flags):
    pair = ranks(command, [*RLHF["grpo"], *flags, "--steps", 10**6, "--out", "run"])
    assert pair[victim].run_until(Path("run/metrics.jsonl").exists)
    pair[victim].signal(signal.SIGKILL)
    survivor = pair[1 - victim]
    assert survivor.wait() == 1
    assert "lost the others" in survivor.output
    assert "Traceback" not in survivor.output


def test_when_one_process_raises_the_other_exits_with_an_error():
    Path("flaky.py").write_text(
        "import os\ndef reward(completions): return [1 / (1 - int(os.environ['RANK']))] * len(completions)"
    )
    first, second = ranks(command, [*RLHF["grpo"], "--reward", "flaky.py:reward", "--out", "run"])
    assert (first.wait(), second.wait()) == (2, 2)
    assert "ZeroDivisionError" in first.output
    assert "ZeroDivisionError" in second.output


def with_a_seed_of_its_own(words):
    command([*words, "--seed", os.environ["RANK"]])


def test_processes_with_different_settings_are_refused():
    for child in ranks(with_a_seed_of_its_own, [*RLHF["sft"], "--out", "run"]):
        assert child.wait() == 2
        assert "seed is 0 in 0, and 1 in 1" in child.output


def on_a_disk_of_its_own(words):
    if os.environ["RANK"] == "1":
        os.chdir(shutil.copytree(".", f"{Path.cwd()}-elsewhere", ignore=shutil.ignore_patterns("run")))
    command(words)


def test_the_best_checkpoint_is_known_to_be_out_of_reach_before_training():
    for child in ranks(on_a_disk_of_its_own, [*RLHF["sft"], "--export-best", "--eval-every", 1, "--out", "run"]):
        assert child.wait() == 2
        assert "every machine needs the first one's run" in child.output


@pytest.mark.parametrize(
    ("flags", "environment", "told"),
    [
        (["--fsdp"], {}, "only one process"),
        ([], {"ACCELERATE_USE_FSDP": "true"}, "only one process"),
        ([], {"ACCELERATE_USE_DEEPSPEED": "true"}, "not supported"),
        # What `accelerate launch --cpu --num_processes 2` leaves its one process.
        ([], {"ACCELERATE_MIXED_PRECISION": "no", "MASTER_ADDR": "127.0.0.1"}, "but started one"),
    ],
)
def test_a_launch_that_only_seems_to_scale_is_an_error(flags, environment, told):
    child = Child(command, [*RLHF["sft"], *flags, "--out", "run"], **environment)
    assert child.wait() == 2
    assert told in child.output


def run_to_the_exit(words):
    atexit._clear()
    command(words)
    atexit._run_exitfuncs()
    assert not [name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names from /proc")
@pytest.mark.parametrize("layout", ["--fsdp", "--no-fsdp"])
def test_no_thread_of_gloos_is_left_to_abort_a_finished_run(layout):
    succeed(ranks(run_to_the_exit, [*RLHF["ppo"], "--steps", 1, layout, "--out", "run"]))


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_two_nodes_on_loopback(launcher):
    words, port = [*RLHF["grpo"], *STEADY], free_port()
    launch = {
        "torchrun": [
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            "--master-port",
            port,
            "--node-rank",
        ],
        "accelerate": [
            *("accelerate.commands.launch", "--config_file", ROOT / "configs/fsdp2.yaml", "--num_machines", 2),
            *("--main_process_ip", "127.0.0.1", "--main_process_port", port, "--machine_rank"),
        ],
    }[launcher]
    nodes = [
        subprocess.Popen(
            [str(word) for word in (sys.executable, "-m", *launch, node, "-m", *words, "--out", "two")],
            env=os.environ | LOOPBACK,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in (0, 1)
    ]
    command([*words, "--out", "one"])
    outputs = [node.communicate(timeout=200)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert f"2 processes, each with a {'shard' if launcher == 'accelerate' else 'whole model'}" in outputs[0]
    assert_close(weights("two"), weights("one"), atol=2e-5, rtol=0)
