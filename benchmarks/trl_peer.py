"""What the language-model rows share: TRL at its fastest, and the time of each step on both sides."""

import json
import time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import rlhf
from benchmarks.harness import Options


def problems(options: Options, count: int) -> list[dict[str, Any]]:
    return list(islice(rlhf.read_data(rlhf.DataConfig(data=options.gsm8k)), count))


def peer_settings(options: Options, out: str, batch: int) -> dict[str, Any]:
    """No activation checkpointing, nothing saved and nothing reported."""
    import torch

    micro_batch = options.peer_micro_batch or 1
    return {
        "output_dir": out,
        "max_steps": options.steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "learning_rate": 1e-6,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": options.peer_precision == "mixed",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def peer_dtype(options: Options) -> str:
    """What the peer's weights are stored in."""
    return "bfloat16" if options.peer_precision == "bfloat16" else "float32"


def our_settings(options: Options, out: str) -> dict[str, Any]:
    shared = {"model": options.model, "dtype": options.dtype, "steps": options.steps}
    return shared | {"out": out, "lora_rank": 0, "lr": 1e-6, "eval_limit": 0}


def peer_step_seconds(trainer: Any) -> list[float]:
    """Train, and time each step from the end of the one before, leaving out the first of several."""
    from transformers import TrainerCallback

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    trainer.add_callback(Clock())
    trainer.train()
    return after_warm_up([end - start for start, end in pairwise(ends)])


def our_steps(run: Path) -> list[dict[str, Any]]:
    return after_warm_up([json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()])


def after_warm_up(steps: list[Any]) -> list[Any]:
    return steps[1:] or steps
