"""How well scores agree with held-out preferences."""

import numpy as np

from classic.runtime.statistics import Calibration, mean_interval, wins
from rlhf.data.example import text_of
from rlhf.data.table import ExampleTable


def agreement(examples: ExampleTable, chosen: np.ndarray, rejected: np.ndarray) -> dict[str, float | None]:
    """Accuracy with its 95% interval, calibration, and what length alone has to do with it."""
    right = wins(chosen, rejected)
    low, high = mean_interval(right, examples.prompt_keys)
    lengths = np.array([[len(text_of(reply)) for reply in each.replies] for each in examples]).T
    # Within pairs and about zero, so that it does not matter which reply is called the first.
    by_score, by_length = chosen - rejected, np.log1p(lengths[0]) - np.log1p(lengths[1])
    spread = np.linalg.norm(by_score) * np.linalg.norm(by_length)
    return {
        "accuracy": float(right.mean()),
        "accuracy_low": low,
        "accuracy_high": high,
        "calibration_error": Calibration.of(chosen, rejected).error,
        "longer_wins": float(wins(*lengths).mean()),
        "length_correlation": float(by_score @ by_length / spread) if spread else None,
    }
