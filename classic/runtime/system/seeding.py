"""Randomness that depends on a run's seed alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and leave the caller's as they were."""
    seed = numbers[0] if len(numbers) == 1 else int(np.random.SeedSequence(numbers).generate_state(1)[0])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class GlobalGenerators:
    """A stream of draws from the global generators, which goes on from one `with` block to the next."""

    def __init__(self, seed: int) -> None:
        with seeded(seed):
            self._states = _states()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        (python, numpy, of_torch), self._states = self._states, _states()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(of_torch)


def _states() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()
