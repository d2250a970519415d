"""Several runs at once, a process and a thread each."""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import cloudpickle

from classic.runtime.errors import RunStopped


def in_parallel[T](jobs: Sequence[Callable[[], T]]) -> Iterator[T]:
    """Each job's result, in order. The jobs may be closures, and what they say is not shown."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    futures: list[Future[T]] = []
    try:
        with ProcessPoolExecutor(min(cores, len(jobs)), multiprocessing.get_context("spawn")) as pool:
            for index in range(len(jobs)):
                while index >= len(futures) or not futures[index].done():
                    # A job is handed over only when a worker is free, since a queued one would outlast Ctrl-C.
                    running = [each for each in futures if not each.done()]
                    if len(running) < cores and len(futures) < len(jobs):
                        futures.append(pool.submit(_run_quietly, cloudpickle.dumps(jobs[len(futures)])))
                    else:
                        wait(running, return_when=FIRST_COMPLETED)
                yield futures[index].result()
    except BrokenProcessPool as error:
        raise RunStopped(
            'A worker process died. It may have run out of memory, or your script lacks `if __name__ == "__main__":`.'
        ) from error


def _run_quietly(job: bytes) -> Any:
    import torch

    torch.set_num_threads(1)
    with redirect_stderr(StringIO()):
        return pickle.loads(job)()
