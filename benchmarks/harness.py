"""Find the peer's fastest settings, run each side of a workload in a new process, and compare."""

import gc
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, get_args

PeerPrecision = Literal["bfloat16", "mixed", "float32"]


@dataclass(frozen=True)
class Options:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The language model."""
    gsm8k: str = "openai/gsm8k:main"
    """GSM8K on the Hub, or a folder with it."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What our side computes in."""
    steps: int = 3
    """Training steps for a language model. The first of several is a warm-up, and counts only in the whole job."""
    peer_precision: PeerPrecision | None = None
    """The peer's weights in bf16, in fp32 under bf16 autocast, or in fp32. Default: the fastest in a sweep."""
    peer_micro_batch: int | None = None
    """The peer's sequences per forward pass. Default: the fastest in a sweep."""


Side = Callable[[Options], float]
"""Runs the workload, and returns its steady rate."""


@dataclass(frozen=True)
class Sweep:
    """How to look for the peer's fastest settings."""

    trial: Side
    """The peer on a part of the workload that has the same sequences, so that trials are short."""
    micro_batches: tuple[int, ...]
    first_micro_batch: int
    precisions: tuple[PeerPrecision, ...] = get_args(PeerPrecision)


@dataclass(frozen=True)
class Row:
    unit: str
    peer_name: str
    ours: Side
    peer: Side
    rounds: int = 1
    """Short rows take turns several times, so that a slow spell of the machine hits both sides."""
    sweep: Sweep | None = None


def compare(name: str, row: Row, options: Options) -> str:
    if row.sweep and not (options.peer_precision and options.peer_micro_batch):
        options = _swept(row.sweep, options)
    rounds = [[_run(side, options, turn) for side in (row.ours, row.peer)] for turn in range(row.rounds)]
    rounds.sort(key=lambda sides: sides[0][0] / sides[1][0])
    ours, peer = rounds[len(rounds) // 2]
    lines = [f"{name}: {ours[0] / peer[0]:.2f}x {row.peer_name}"]
    if row.sweep:
        lines[0] += f" at --peer-precision {options.peer_precision} --peer-micro-batch {options.peer_micro_batch}"
    if row.rounds > 1:
        lines[0] += f", the median of {' '.join(f'{mine[0] / theirs[0]:.2f}' for mine, theirs in rounds)}"
    for side, (rate, seconds, gigabytes) in (("ours", ours), (row.peer_name, peer)):
        lines.append(f"  {side:>8}: {rate:.4g} {row.unit}, whole job {seconds:.0f} s, peak memory {gigabytes:.2f} GB")
    return "\n".join(lines)


def fastest_settings(sweep: Sweep, options: Options) -> Options:
    """Try every precision, then move the micro-batch down and up for as long as that is faster."""

    @cache
    def rate(precision: PeerPrecision, micro_batch: int) -> float:
        gc.collect()
        found = sweep.trial(replace(options, peer_precision=precision, peer_micro_batch=micro_batch, steps=1))
        print(f"sweep: {precision} at a micro-batch of {micro_batch} runs at {found:.4g}", flush=True)
        return found

    best = first = options.peer_micro_batch or sweep.first_micro_batch
    precision = options.peer_precision or max(sweep.precisions, key=lambda each: rate(each, first))
    sizes = [] if options.peer_micro_batch else sorted(sweep.micro_batches)
    for direction in ([each for each in sizes[::-1] if each < first], [each for each in sizes if each > first]):
        for size in direction:
            if rate(precision, size) <= rate(precision, best):
                break
            best = size
    return replace(options, peer_precision=precision, peer_micro_batch=best)


@cache  # Rows with the same peer share its sweep and its run.
def _swept(sweep: Sweep, options: Options) -> Options:
    return _in_new_process(fastest_settings, sweep, options)


@cache
def _run(side: Side, options: Options, turn: int) -> tuple[float, float, float]:
    started = time.perf_counter()
    rate, gigabytes = _in_new_process(_measure, side, options)
    return rate, time.perf_counter() - started, gigabytes


def _in_new_process(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _print_to_stderr) as process:
        return process.submit(work, *args).result()


def _print_to_stderr() -> None:
    sys.stdout = sys.stderr  # Peers print their logs.


def _measure(side: Side, options: Options) -> tuple[float, float]:
    import torch

    rate = side(options)
    if torch.cuda.is_available() and (on_the_gpu := torch.cuda.max_memory_allocated()):
        return rate, on_the_gpu / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return rate, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
