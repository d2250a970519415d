"""Scored replies to held-out prompts as metrics, and two models' replies as a comparison."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from classic.runtime.run.trainer import Rows
from classic.runtime.statistics import mean_interval
from classic.runtime.verdict import BETTER, WORSE, Comparison, column, compare
from rlhf.rewards.mix import mean

SUCCESS, RETURN = "success_rate", "reward/return"
# What a verdict rests on. A reward that was trained on may have been gamed, so it comes last.
DECIDING = ("judge", "accuracy", SUCCESS, RETURN, "reward")
TEXTS = ("prompt", "completion")
_WITH_ROOM = "with_room_to_finish"


def scores_of(name: str, *evaluations: Rows) -> list[list[float | None]]:
    """A column of each. An environment may mention `is_success` only when it is true, so its absence is a failure."""
    columns = [column(rows, name) for rows in evaluations]
    if name == SUCCESS and any(each is not None for scores in columns for each in scores):
        return [[float(bool(each)) for each in scores] for scores in columns]
    return columns


def metrics_of(rows: Rows) -> dict[str, float | None]:
    """The mean of every number in the rows."""
    names = [name for name in rows[0] if name not in (*TEXTS, "completion_ids", "seed", "member", _WITH_ROOM)]
    metrics = {name: mean(*scores_of(name, rows)) for name in names}
    if metrics.get(SUCCESS, 0) is None:
        del metrics[SUCCESS]
    metrics["length"] = metrics.pop("tokens")
    return metrics


def intervals_of(rows: Rows, prompts: np.ndarray) -> dict[str, float | None]:
    intervals: dict[str, float | None] = {}
    for name in DECIDING:
        values = np.array(scores_of(name, rows)[0], float)
        if (scored := ~np.isnan(values)).any():
            intervals[f"{name}_low"], intervals[f"{name}_high"] = mean_interval(values[scored], prompts[scored])
    return intervals


def with_room_to_finish(before: Rows, after: Rows, finish: Callable[[list[int]], Rows]) -> list[dict[str, Any]]:
    """A model must not win because the other one's reply was cut off, so such replies are finished and scored again.

    Where both were cut off and the score is graded, both had the same room, and the limit is part of the task.
    """
    is_right_or_wrong = {name: len({*column(before, name), *column(after, name)} - {None}) <= 2 for name in DECIDING}

    def may_have_lost_by_the_limit(old: Any, new: Any) -> bool:
        lost = [name for name in DECIDING if None not in (old.get(name), new.get(name)) and old[name] < new[name]]
        return not old["finished"] and any(new["finished"] or is_right_or_wrong[name] for name in lost)

    rows = [dict(row) for row in before]
    cut_off = [index for index, pair in enumerate(zip(before, after, strict=True)) if may_have_lost_by_the_limit(*pair)]
    for index, finished in zip(cut_off, finish(cut_off) if cut_off else [], strict=True):
        rows[index][_WITH_ROOM] = {name: finished[name] for name in DECIDING if name in finished}
    return rows


def compare_replies(before: Rows, after: Rows, prompts: Sequence[int] | np.ndarray) -> list[Comparison]:
    found: list[Comparison] = []
    for name in DECIDING:
        if name != RETURN or len({*column(before, name), *column(after, name)}) > 1:  # Or other rewards are the task.
            found += compare(name, *_fair_scores(before, after, name), "prompts", prompts)
    old, new = ([float(None not in (row["reward"], row.get("judge", 0))) for row in rows] for rows in (before, after))
    (scored,) = compare("scored_rate", old, new, "prompts", prompts)
    return {WORSE: [scored, *found], BETTER: [*found, scored]}.get(scored.outcome, found)


def room_given(before: Rows) -> str:
    count = sum(_WITH_ROOM in row for row in before)
    return f"{count:,} earlier replies that had been cut off were given room to finish." if count else ""


def _fair_scores(before: Rows, after: Rows, name: str) -> tuple[list[float | None], list[float | None]]:
    old, new = scores_of(name, before, after)
    worst = min((score for score in old + new if score is not None), default=None)
    for index, (row, was, now) in enumerate(zip(before, old, new, strict=True)):
        if was is not None and now is None and after[index].get("too_long_to_score"):  # Length must never pay.
            new[index] = worst
        elif was is not None and now is not None and (finished := row.get(_WITH_ROOM, {}).get(name)) is not None:
            old[index] = max(was, min(finished, now))  # More room can take a gain away, but never makes one.
    return old, new
