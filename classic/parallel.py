"""Several runs at once, a process and a thread each."""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from io import StringIO
from typing import Any, TypeVar

import cloudpickle

T = TypeVar("T")


def in_parallel(jobs: Sequence[Callable[[], T]]) -> Iterator[T]:
    """Each job's result, in order. The jobs may be closures, and what they say is not shown."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ProcessPoolExecutor(min(cores, len(jobs)), multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_run_quietly, map(cloudpickle.dumps, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def _run_quietly(job: bytes) -> Any:
    import torch

    torch.set_num_threads(1)
    with redirect_stderr(StringIO()):
        return pickle.loads(job)()
