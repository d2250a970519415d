"""Did the model get better? Two models on the same held-out rows, compared row by row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from classic.runtime.statistics import change_interval, difference_p_value
from classic.runtime.system.files import plain

BETTER, WORSE, SAME, UNKNOWN = "better", "worse", "not distinguishable", "unknown"
# With fewer than these, even a gain on every one could be chance.
FEWEST_UNITS, FEWEST_SEEDS = 6, 4


@dataclass(frozen=True)
class Comparison:
    figure: str
    outcome: str
    before: float
    after: float
    change: float
    change_low: float
    change_high: float
    count: int
    unit: str
    unscored: int

    def __str__(self) -> str:
        if self.figure.endswith(("accuracy", "_rate")):
            values = f"{self.before:.1%} → {self.after:.1%}, {100 * self.change:+.1f} points"
            interval = f"{100 * self.change_low:+.1f} to {100 * self.change_high:+.1f}"
        else:
            values = f"{self.before:.4g} → {self.after:.4g}, {self.change:+.4g}"
            interval = f"{self.change_low:+.4g} to {self.change_high:+.4g}"
        doubt = f"95% interval {interval}" if math.isfinite(self.change_low) else "too few for an interval"
        if self.change_low == self.change_high:
            doubt = "all changed alike" if self.change else "none changed"
        if self.unscored:
            doubt += f"; left out for want of a score: {self.unscored:,} rows"
        return f"{self.figure.replace('_', ' ')} {values} ({self.unit}: {self.count:,}; {doubt})"


def compare(
    figure: str,
    before: Sequence[float | None],
    after: Sequence[float | None],
    unit: str,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> list[Comparison]:
    """One comparison, on the rows that have a score on both sides, or none if no row has.

    Rows with the same number in `groups` count as one `unit`. The figure is Σ scores / Σ `weights`.
    """
    old, new = np.array(before, float), np.array(after, float)
    if not (both := np.isfinite(old) & np.isfinite(new)).any():
        return []
    groups = (np.arange(len(old)) if groups is None else np.asarray(groups))[both]
    weights = (np.ones(len(old)) if weights is None else np.asarray(weights, float))[both]
    low, high = change_interval((new - old)[both], weights, groups)
    up, down = (WORSE, BETTER) if figure == "loss" else (BETTER, WORSE)
    outcome = up if low > 0 else down if high < 0 else SAME
    first, last = (float(each[both].sum() / weights.sum()) for each in (old, new))
    counts = len(np.unique(groups)), unit, int((~both).sum())
    return [Comparison(figure, outcome, first, last, last - first, low, high, *counts)]


def verdict(comparisons: Sequence[Comparison], flaw: str = "", advice: str = "") -> dict[str, Any]:
    """The first comparison decides, unless the test has a `flaw`. Any that disagrees with it is in the text too."""
    if not comparisons:
        return no_verdict(f"no held-out row has a recorded score from both before and after. {advice}".strip(". "))
    if flaw:
        return no_verdict(f"{comparisons[0]}. {flaw}".strip(". "))
    first, *others = comparisons
    text = f"{first.outcome.capitalize()}: {first}."
    text += "".join(f" But {each.outcome} by {each}." for each in others if each.outcome != first.outcome)
    text = f"{text} {advice}".strip()
    return {"outcome": first.outcome, "text": text, "comparisons": [plain(asdict(each)) for each in comparisons]}


def compare_seeds(first: Sequence[float], second: Sequence[float]) -> str:
    """Whether the first method's results, one for each seed, are higher than the second's."""
    if difference_p_value(first, second) > 0.05:
        return SAME
    return BETTER if np.sign(np.subtract.outer(first, second)).sum() > 0 else WORSE


def smallest_visible_change(spread: float, count: int) -> float:
    """The change that is found four times in five, if scores before and after have this spread and correlate by ½."""
    return (1.96 + 0.84) * spread / math.sqrt(count)


def no_verdict(reason: str) -> dict[str, Any]:
    return {"outcome": UNKNOWN, "text": f"Unknown: {reason}.", "comparisons": []}


def column(rows: Sequence[Mapping[str, Any]], name: str) -> list[float | None]:
    return [row.get(name) for row in rows]
