"""Run each side of a workload in a new process, and compare."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Literal


@dataclass(frozen=True)
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The language model."""
    gsm8k: str = "openai/gsm8k:main"
    """GSM8K on the Hub, or a folder with it."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """What both sides compute in."""
    steps: int = 3
    """Training steps for a language model. The first is a warm-up, and counts only in the whole job."""
    peer_micro_batch: int | None = None
    """Default: the row's own. docs/benchmarks.md says which were compared."""


Side = Callable[[Options], float]
"""Runs the workload, and returns its steady rate."""


@dataclass(frozen=True)
class Row:
    unit: str
    peer_name: str
    ours: Side
    peer: Side
    rounds: int = 1
    """Short rows take turns several times, so that a slow spell of the machine hits both sides."""


def compare(name: str, row: Row, options: Options) -> str:
    rounds = [[_in_new_process(side, options, turn) for side in (row.ours, row.peer)] for turn in range(row.rounds)]
    rounds.sort(key=lambda sides: sides[0][0] / sides[1][0])
    ours, peer = rounds[len(rounds) // 2]
    lines = [f"{name}: {ours[0] / peer[0]:.2f}x {row.peer_name}"]
    if row.rounds > 1:
        lines[0] += f", the median of {' '.join(f'{mine[0] / theirs[0]:.2f}' for mine, theirs in rounds)}"
    for side, (rate, seconds, gigabytes) in (("ours", ours), (row.peer_name, peer)):
        lines.append(f"  {side:>8}: {rate:.4g} {row.unit}, whole job {seconds:.0f} s, peak memory {gigabytes:.2f} GB")
    return "\n".join(lines)


@cache  # rows with the same peer share its run
def _in_new_process(side: Side, options: Options, turn: int) -> tuple[float, float, float]:
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        rate, gigabytes = process.submit(_measure, side, options).result()
    return rate, time.perf_counter() - started, gigabytes


def _measure(side: Side, options: Options) -> tuple[float, float]:
    sys.stdout = sys.stderr  # peers print their logs
    rate = side(options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return rate, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
