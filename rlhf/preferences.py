"""How well scores agree with held-out preferences."""

from collections.abc import Sequence

import numpy as np

from classic.runtime.statistics import bootstrap_interval
from rlhf.data.example import Example

_CONFIDENCE_BINS = 5


def wins(chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
    """1 where the chosen reply is ahead, 0 where it is behind, and a half for a tie, as a coin would get."""
    return (np.sign(chosen - rejected) + 1) / 2


def agreement(examples: Sequence[Example], chosen: np.ndarray, rejected: np.ndarray) -> dict[str, float | None]:
    """Accuracy with its 95% interval, calibration, and what length alone has to do with it."""
    right = wins(chosen, rejected)
    # Pairs with one prompt are not independent, so it is prompts that are resampled.
    _, prompts = np.unique(np.array([each.prompt_key() for each in examples], np.uint64), return_inverse=True)
    totals, counts = np.bincount(prompts, right), np.bincount(prompts)
    low, high = bootstrap_interval(
        range(len(counts)), lambda drawn: totals[drawn.astype(int)].sum(-1) / counts[drawn.astype(int)].sum(-1)
    )

    confidence = 1 / (1 + np.exp(-np.abs(chosen - rejected)))
    bins = np.minimum((confidence - 0.5) * 2 * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
    lengths = np.array([[len(reply) for reply in each.replies] for each in examples]).T
    # Within pairs and about zero, so that it does not matter which reply is called the first.
    by_score, by_length = chosen - rejected, np.log1p(lengths[0]) - np.log1p(lengths[1])
    spread = np.linalg.norm(by_score) * np.linalg.norm(by_length)
    return {
        "accuracy": float(right.mean()),
        "accuracy_low": low,
        "accuracy_high": high,
        "calibration_error": float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right)),
        "longer_wins": float(wins(*lengths).mean()),
        "length_correlation": float(by_score @ by_length / spread) if spread else None,
    }
