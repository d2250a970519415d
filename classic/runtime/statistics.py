"""Summaries of noisy results. Intervals are 95% ones, and the same values always give the same interval."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_DRAWS, _IN_A_TAIL = 3999, 100  # 100 / (3999 + 1) is 2.5%
_Z = 1.959964
_ENOUGH_TO_RESAMPLE = 5
_CONFIDENCE_BINS = 5


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half along the last axis, which one wild seed cannot move (Agarwal et al. 2021)."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def bootstrap_interval(values: ArrayLike, statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    """The percentile interval of a statistic of the last axis."""
    values, random = np.asarray(values), np.random.default_rng(0)
    found = [statistic(random.choice(values, shape)) for shape in _batches(len(values))]
    return _tails(np.concatenate(found))


def mean_interval(values: ArrayLike, groups: ArrayLike, weights: ArrayLike | None = None) -> tuple[float, float]:
    """For Σ values / Σ weights. Rows of one group, such as a prompt, are not independent, so groups are resampled."""
    values = np.asarray(values, float)
    totals, counts = _by_group(groups, values, np.ones_like(values) if weights is None else weights)
    low, high = bootstrap_interval(np.arange(len(counts)), lambda drawn: totals[drawn].sum(-1) / counts[drawn].sum(-1))
    if weights is not None or not np.isin(values, (0, 1)).all():
        return low, high
    # Resampling would call 0 right out of 20 a certain 0%. Wilson's interval does not.
    is_rare = min(np.count_nonzero(totals), np.count_nonzero(counts - totals)) < _ENOUGH_TO_RESAMPLE
    share, prior = values.mean(), _Z**2 / len(counts if is_rare else values)
    reach = np.sqrt(prior * share * (1 - share) + prior**2 / 4)
    lowest, highest = np.clip((share + prior / 2 + np.array([-reach, reach])) / (1 + prior), 0, 1).tolist()
    return min(low, lowest), max(high, highest)


def change_interval(changes: ArrayLike, weights: ArrayLike, groups: ArrayLike) -> tuple[float, float]:
    """For Σ changes / Σ weights, from the same ratio on random halves of the groups (Hartigan 1969).

    It leaves out 0 exactly when a paired permutation test rejects, so it keeps its level on few rows and on
    scores of 0 or 1, where a bootstrap or a t-test does not. On five groups or fewer it has no ends.
    """
    totals, sizes = _by_group(groups, changes, weights)
    random = np.random.default_rng(0)
    halves = (random.integers(0, 2, shape, dtype=bool).astype(float) for shape in _batches(len(sizes)))
    total, size = np.concatenate([half @ np.stack([totals, sizes], 1) for half in halves]).T
    total[np.abs(total) < 1e-12 * np.abs(totals).sum()] = 0  # changes that cancel, but for rounding
    low, high = (np.divide(total, size, out=np.full(_DRAWS, end), where=size > 0) for end in (-np.inf, np.inf))
    return _tails(low)[0], _tails(high)[1]


def difference_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """How often two sets of seeds would rank this far apart if one method had made both: a permutation test.

    It goes by ranks, so that one wild seed decides nothing.
    """
    pooled, count = np.concatenate([first, second]), np.size(first)
    ranks = np.sign(pooled[:, None] - pooled).sum(1)  # Centred on 0, with ties shared.
    if math.comb(len(ranks), count) <= _DRAWS:
        sums = np.array([sum(each) for each in itertools.combinations(ranks, count)])
    else:
        sums = np.random.default_rng(0).permuted(np.tile(ranks, (_DRAWS, 1)), axis=1)[:, :count].sum(1)
    return float((np.abs(sums) >= abs(ranks[:count].sum())).mean())


def expected_best(scores: np.ndarray, k: int) -> float:
    """The mean, over all ways to pick k of the scores, of the best. For 0 and 1 it is pass@k (Chen et al. 2021)."""
    count = len(scores)
    # The chance that all k come from the lowest count − 1, count − 2, ...
    all_below = np.cumprod(np.maximum(1 - k / np.arange(count, 0, -1), 0))
    return float(-np.diff(all_below, prepend=1) @ np.sort(scores)[::-1])


def wins(chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
    """1 where the chosen reply is ahead, 0 where it is behind, and a half for a tie, as a coin would get."""
    return (np.sign(chosen - rejected) + 1) / 2


class Calibration(NamedTuple):
    """For each band of confidence that has any pairs."""

    confidence: np.ndarray
    accuracy: np.ndarray
    pairs: np.ndarray

    @classmethod
    def of(cls, chosen: np.ndarray, rejected: np.ndarray) -> "Calibration":
        confidence = 1 / (1 + np.exp(-np.abs(chosen - rejected)))
        bins = np.minimum((confidence - 0.5) * 2 * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
        stated, right, pairs = _by_group(bins, confidence, wins(chosen, rejected), np.ones_like(confidence))
        return cls(stated / pairs, right / pairs, pairs)

    @property
    def error(self) -> float:
        return float(np.average(np.abs(self.confidence - self.accuracy), weights=self.pairs))


def _by_group(groups: ArrayLike, *columns: ArrayLike) -> list[np.ndarray]:
    _, numbers = np.unique(groups, return_inverse=True)
    return [np.bincount(numbers, np.asarray(column, float)) for column in columns]


def _batches(width: int) -> Iterator[tuple[int, int]]:
    """Shapes that make up all the draws, a few megabytes at a time."""
    size = max(1, 2**19 // width)
    return ((min(size, _DRAWS - start), width) for start in range(0, _DRAWS, size))


def _tails(draws: np.ndarray) -> tuple[float, float]:
    ordered = np.sort(draws)
    return float(ordered[_IN_A_TAIL - 1]), float(ordered[-_IN_A_TAIL])
