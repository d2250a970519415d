"""Scored replies to held-out prompts as figures, and two models' replies as a comparison."""

from numpy.typing import ArrayLike

from classic.runtime.trainer import Rows
from classic.runtime.verdict import BETTER, WORSE, Comparison, column, compare
from rlhf.rewards.mix import mean

# What a verdict rests on. A reward that was trained on may have been gamed, so it comes last.
DECIDING = ("judge", "accuracy", "reward")
TEXTS = ("prompt", "completion")


def figures_of(rows: Rows) -> dict[str, float | None]:
    """The mean of every number in the rows."""
    figures = {name: mean(column(rows, name)) for name in rows[0] if name not in TEXTS}
    figures["length"] = figures.pop("tokens")
    return figures


def compare_replies(before: Rows, after: Rows, prompts: ArrayLike) -> list[Comparison]:
    found: list[Comparison] = []
    for name in DECIDING:
        found += compare(name, column(before, name), column(after, name), "prompts", prompts)
    # Where a reward or judge gives None, a model could seem to gain by leaving only its easy rows to be scored.
    old, new = ([float(None not in (row["reward"], row.get("judge", 0))) for row in rows] for rows in (before, after))
    (scored,) = compare("scored_rate", old, new, "prompts", prompts)
    return {WORSE: [scored, *found], BETTER: [*found, scored]}.get(scored.outcome, found)
