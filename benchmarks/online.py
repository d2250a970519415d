"""GRPO against TRL's GRPOTrainer, in completion tokens a second."""

import json
import tempfile
import time
import zlib
from dataclasses import dataclass
from itertools import islice
from typing import Any

import rlhf
from benchmarks.harness import Options, Row

GROUP_SIZE = 8


def varying(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no work can be skipped."""
    return [zlib.crc32(str(tokens).encode()) / 2**32 for tokens in completion_ids]


@dataclass(frozen=True)
class Workload:
    prompts: int = 4
    new_tokens: int = 256
    kl_coef: float = 0.04
    peer_micro_batch: int = 1

    def rows(self, options: Options) -> list[dict[str, Any]]:
        """Exactly one step's worth, so that both sides see the same prompts however they shuffle."""
        return list(islice(rlhf.read_data(rlhf.DataConfig(data=options.gsm8k)), self.prompts))

    def ours(self, options: Options) -> float:
        with tempfile.TemporaryDirectory() as out:
            config = rlhf.GRPOConfig(
                model=options.model,
                out=out,
                dtype=options.dtype,
                steps=options.steps,
                prompts_per_step=self.prompts,
                group_size=GROUP_SIZE,
                max_new_tokens=self.new_tokens,
                kl_coef=self.kl_coef,
                lora_rank=0,
                lr=1e-6,
                eval_limit=0,
            )
            run = rlhf.grpo(config, data=self.rows(options), reward=varying)
            _, *steps = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
        return sum(step["completion_tokens"] for step in steps) / sum(step["seconds"] for step in steps)

    def peer(self, options: Options) -> float:
        import datasets
        import trl

        tokens: list[int] = []

        def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
            tokens.append(sum(map(len, completion_ids)))
            return varying(completion_ids)

        micro_batch = options.peer_micro_batch or self.peer_micro_batch
        with tempfile.TemporaryDirectory() as out:
            config = trl.GRPOConfig(
                **peer_settings(options, out, micro_batch, self.prompts * GROUP_SIZE),
                num_generations=GROUP_SIZE,
                max_completion_length=self.new_tokens,
                beta=self.kl_coef,
                learning_rate=1e-6,
            )
            trainer = trl.GRPOTrainer(options.model, reward, config, datasets.Dataset.from_list(self.rows(options)))
            seconds = timed_steps(trainer)
        return sum(tokens[1:]) / sum(seconds[1:])


def peer_settings(options: Options, out: str, micro_batch: int, batch: int) -> dict[str, Any]:
    """TRL at its fastest: no activation checkpointing, nothing saved and nothing reported."""
    import torch

    return {
        "output_dir": out,
        "max_steps": options.steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": options.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def timed_steps(trainer: Any) -> list[float]:
    from transformers import TrainerCallback

    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.began)

    trainer.add_callback(Clock())
    trainer.train()
    return seconds


_DENSE = Workload()
ROWS = {"grpo-dense": Row("completion tokens/s", "TRL", _DENSE.ours, _DENSE.peer)}
