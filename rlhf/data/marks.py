"""Columns that mark a row as one not to learn from."""

from rlhf.data import columns as names
from rlhf.data.cells import NotSkippable
from rlhf.data.columns import Row, normalise, one_of

_THUMBS_DOWN = ("false", "bad", "undesirable", "rejected", "thumbs_down", "👎")
_ZERO_OR_MINUS_ONE = ("0", "_1")


def has_no_weight(row: Row) -> bool:
    return "weight" in row and normalise(row["weight"]) in ("0", "0.0", "false")


def take_thumbs_down(row: Row) -> bool:
    """Whether the row's label is against its reply. A label that says either way is taken out of the row."""
    if not (name := one_of(row, names.THUMBS, "label")):
        return False
    mark = normalise(row[name]).removesuffix(".0")
    if name == "label" and mark in _ZERO_OR_MINUS_ONE:
        raise NotSkippable(
            f"'label' is {row[name]}, which could be a thumbs down or a class. Add --columns thumbs=label to leave "
            "such rows out, or --columns label= to train on them."
        )
    if mark in (*_THUMBS_DOWN, "true") or name != "label":
        del row[name]
    return mark in _THUMBS_DOWN or (name != "label" and mark in (*_ZERO_OR_MINUS_ONE, "no", "down"))
