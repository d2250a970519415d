"""The columns that make up a prompt together with its question: what leads up to it, its context and its choices."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from rlhf.data import columns as names
from rlhf.data.cells import as_text, is_missing, parsed
from rlhf.data.columns import Row

_COLUMNS = frozenset((*names.BEFORE_PROMPT, *names.AFTER_PROMPT, *names.CHOICES))


def has_paragraphs(row: Row) -> bool:
    return not _COLUMNS.isdisjoint(row)


def take_paragraphs(row: Row, question: str) -> str:
    before = [_take_text(row, name) for name in names.BEFORE_PROMPT]
    after = [_take_text(row, name) for name in names.AFTER_PROMPT]
    text = "\n\n".join(filter(None, [*before, question, *after]))
    return "\n\n".join(filter(None, [text, *(_take_choices(row, name, text) for name in names.CHOICES)]))


def _take_text(row: Row, name: str) -> str:
    """A list as `input` is usually a reward's test cases, so it stays a column. Other lists are passages."""
    if isinstance(cell := row.get(name), list) and name != "input" and _are_texts(cell):
        return "\n\n".join(row.pop(name))
    return "" if isinstance(cell, list | dict) or is_missing(row.pop(name, None)) else as_text(cell, name)


def _take_choices(row: Row, name: str, prompt: str) -> str:
    """A line for each, unless the prompt lists them already."""
    choices, labels = parsed(row.get(name)), ascii_uppercase
    if isinstance(choices, Mapping):  # As ARC has them, or by their letters.
        choices, labels = choices.get("text", list(choices.values())), choices.get("label", list(choices))
    if not _are_texts(choices) or len(choices) > len(labels) or all(choice in prompt for choice in choices):
        return ""
    del row[name]
    return "\n".join(f"{label}. {choice}" for label, choice in zip(labels, choices, strict=False))


def _are_texts(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(each, str) for each in cell)
