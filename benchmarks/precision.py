"""python -m benchmarks.precision: does half precision learn as well as fp32? Each seed is run in both."""

import tempfile
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tyro

import rlhf

MODEL = "distilbert/distilgpt2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"


@dataclass(frozen=True)
class Options:
    trainers: tuple[Literal["grpo", "reward"], ...] = ("grpo", "reward")
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    """What to compare with float32."""
    seeds: int = 5


def train(trainer: str, dtype: str, seed: int) -> dict[str, Any]:
    """A run's summary. Both are short enough to end below their ceiling, where a difference could not show."""
    with tempfile.TemporaryDirectory() as out:
        shared: dict[str, Any] = {"model": MODEL, "data": rlhf.bundled_data("reviews"), "dtype": dtype, "seed": seed}
        shared |= {"out": out, "lr": 3e-4}
        if trainer == "reward":
            # With no fitted head to start from, all that is learned comes from the gradient steps.
            return rlhf.reward(rlhf.RewardConfig(**shared, batch_size=16, probe_rows=0)).summary
        sampling: dict[str, Any] = {"max_new_tokens": 20, "group_size": 4, "eval_temperature": 1.0}
        return rlhf.grpo(rlhf.GRPOConfig(**shared, **sampling, reward=(SENTIMENT,), steps=12)).summary


def main(options: Options) -> None:
    """Print each seed's held-out metric in both precisions, and their mean difference with its standard error."""
    for trainer in options.trainers:
        metric, found = "reward" if trainer == "grpo" else "accuracy", {}
        for dtype in (options.dtype, "float32"):
            runs = [train(trainer, dtype, seed) for seed in range(options.seeds)]
            found[dtype] = after = np.array([run["after"][metric] for run in runs])
            seeds = " ".join(f"{each:.3f}" for each in after)
            print(f"{trainer} in {dtype}: {metric} {runs[0]['before'][metric]:.3f} → {seeds}, mean {after.mean():.3f}")
        differences = found[options.dtype] - found["float32"]
        error = differences.std(ddof=1) / options.seeds**0.5
        print(f"{trainer}: the difference is {differences.mean():+.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
