"""Summaries of noisy results."""

from collections.abc import Callable, Sequence

import numpy as np


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half along the last axis, which one wild seed cannot move (Agarwal et al. 2021)."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def bootstrap_interval(values: Sequence[float], statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    """The 95% percentile interval of a statistic of the last axis. The same values give the same interval."""
    resamples = np.random.default_rng(0).choice(np.asarray(values, float), (5000, len(values)))
    low, high = np.quantile(statistic(resamples), [0.025, 0.975])
    return float(low), float(high)
