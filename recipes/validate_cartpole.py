"""Check PPO, GRPO and the KL penalty on CartPole. Run it after changing anything in classic/core.

python recipes/validate_cartpole.py [--seed N] [--seeds N]

These are the functions that `rlhf` trains language models with, so a fault shows here in about a minute.
"""

import json
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import classic
from classic.parallel import in_parallel
from classic.runtime.cli import friendly_errors, parse_flags
from classic.runtime.config import PositiveCount, Seed, Settings
from classic.runtime.errors import Diverged
from classic.validation import enough_pass

SOLVED = 475


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """Check PPO, GRPO and the KL penalty on CartPole."""

    seed: Seed = 0
    """The first seed."""
    seeds: PositiveCount = 5
    """How many seeds. Four in five must pass."""


def train(algorithm: str, seed: int, **settings: Any) -> tuple[float, float]:
    """The return on fresh episodes, and the mean KL over the last ten lines of the log."""
    with tempfile.TemporaryDirectory() as out:
        try:
            run = classic.train(classic.configure(algorithm, "CartPole-v1", seed=seed, out=out, **settings))
        except Diverged:
            return math.nan, math.nan
        last_lines = (run.path / "metrics.jsonl").read_text().splitlines()[-10:]
    return run.summary["after"]["return"], fmean(json.loads(line)["kl"] for line in last_lines)


def solves(algorithm: str, seed: int) -> tuple[bool, str]:
    score, _ = train(algorithm, seed)
    return score >= SOLVED, f"{score:.0f}"


def penalty_holds_the_policy(seed: int) -> tuple[bool, str]:
    """A heavy penalty must keep GRPO far closer to its starting policy than no penalty does."""
    free, held = (train("grpo", seed, kl_coef=coef, steps=30_000)[1] for coef in (0, 5))
    return held < free / 10, f"{free:.3f}→{held:.4f}"


CHECKS: dict[str, Callable[[int], tuple[bool, str]]] = {
    "PPO": partial(solves, "ppo"),
    "GRPO": partial(solves, "grpo"),
    "KL penalty": penalty_holds_the_policy,
}


def main() -> int:
    options = parse_flags(Options)
    seeds = range(options.seed, options.seed + options.seeds)
    results = in_parallel([partial(check, seed) for check in CHECKS.values() for seed in seeds])
    failures = 0
    for name in CHECKS:
        passes, details = zip(*(next(results) for _ in seeds), strict=True)
        passed = enough_pass(passes)
        print(f"{'pass' if passed else 'FAIL'}  {name:<11} {'  '.join(details)}", flush=True)
        failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    with friendly_errors():
        sys.exit(main())
