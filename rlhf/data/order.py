"""The order that training rows are taken in."""

from functools import lru_cache

import numpy as np


def shuffled_rows(size: int, seed: int, start: int, count: int) -> list[int]:
    """Part of an endless sequence of shuffled epochs. The position in it is all the state there is."""
    return [int(_epoch(size, seed, at // size)[at % size]) for at in range(start, start + count)]


@lru_cache(maxsize=2)
def _epoch(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
