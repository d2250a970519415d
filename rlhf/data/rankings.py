"""The replies that a row ranks: a chosen and a rejected one, two with a winner, or a list with scores."""

import math
from collections.abc import Mapping
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data import columns as names
from rlhf.data.cells import NotSkippable, brief
from rlhf.data.columns import Row, normalise, one_of

MAX_RANKED_REPLIES = 64

_WINNERS = {"a": 0, "b": 1, "model_a": 0, "model_b": 1, "response_a": 0, "response_b": 1}
_TIES = ("tie", "tie_(bothbad)", "both_bad", "both", "neither", "equal", "draw")
_TWO_REPLIES = (*names.PAIRS, *(contest[:2] for contest in names.CONTESTS))
_RANKED_COLUMNS = frozenset(names.CANDIDATES).union(*_TWO_REPLIES)

Candidate = tuple[float, Any, str]
"""A reply's merit, its cell, and the column that it is in."""


def has_ranking(row: Row) -> bool:
    if _RANKED_COLUMNS.isdisjoint(row):
        return False
    if any(first in row and second in row for first, second in _TWO_REPLIES):
        return True
    lists = [row[name] for name in names.CANDIDATES if isinstance(row.get(name), list)]
    return bool(lists) and (
        any(name in row for name in (*names.SCORES, *names.RANKS))
        or any(isinstance(item, Mapping) and _merit(item) is not None for item in lists[0])
    )


def take_ranking(row: Row) -> list[Candidate]:
    """Take the replies out of a row, the best first. There are none if it does not rank any."""
    for chosen, rejected in names.PAIRS:
        if chosen in row and rejected in row:
            is_tie = any(normalise(row[name]) in _TIES for name in ("winner", "status") if name in row)
            return [(not is_tie, row.pop(chosen), chosen), (0, row.pop(rejected), rejected)]
    return sorted(_take_contest(row) or _take_list(row), key=lambda candidate: -candidate[0])


def _take_contest(row: Row) -> list[Candidate]:
    for first, second, label_names, labels in names.CONTESTS:
        if first in row and second in row and (label := one_of(row, label_names, "winner")):
            winner = _winner(row.pop(label), label, labels or _WINNERS)
            return [(index == winner, row.pop(name), name) for index, name in enumerate((first, second))]
    return []


def _take_list(row: Row) -> list[Candidate]:
    name = one_of(row, names.CANDIDATES, "replies") if has_ranking(row) else None
    if name is None or not isinstance(row[name], list):
        return []
    items = row.pop(name)
    if not 2 <= len(items) <= MAX_RANKED_REPLIES:
        fault = UserError if len(items) < 2 else NotSkippable
        raise fault(f"{name!r} should hold 2 to {MAX_RANKED_REPLIES} replies, but holds {len(items)}.")
    if column := one_of(row, (*names.SCORES, *names.RANKS), "scores"):
        numbers = row.pop(column)
        if not isinstance(numbers, list) or len(numbers) != len(items):
            raise UserError(f"{column!r} should hold one number for each of the {len(items)} replies.")
        merits = [as_number(each, column) * (-1 if column in names.RANKS else 1) for each in numbers]
    else:
        merits = [as_number(_merit(item) if isinstance(item, Mapping) else None, name) for item in items]
    return [(merit, _reply_in(item), name) for merit, item in zip(merits, items, strict=True)]


def _reply_in(item: Any) -> Any:
    """An item is a reply, or an object that holds one beside its score. A message stays whole."""
    if not isinstance(item, Mapping) or "role" in item:
        return item
    return next((item[key] for key in (*names.COMPLETION, "answer", "text", "content") if key in item), item)


def _winner(label: Any, column: str, labels: Mapping[str, int]) -> int | None:
    text = normalise(label).removesuffix(".0")
    if text not in labels and text not in _TIES:
        expected = "A, B or tie" if labels is _WINNERS else " or ".join(labels)
        raise UserError(f"{column!r} is {brief(label)}. Expected {expected}.")
    return labels.get(text)


def _merit(item: Mapping[str, Any]) -> Any:
    if isinstance(item.get("rank"), int | float):
        return -item["rank"]
    return next((item[key] for key in ("score", "overall_score", "reward", "rating") if key in item), None)


def as_number(cell: Any, column: str) -> float:
    try:
        if math.isfinite(number := float(cell)):
            return number
    except (TypeError, ValueError):
        pass
    raise UserError(f"{column!r} should give each reply a number, but has {brief(cell)}.")
