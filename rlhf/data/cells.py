"""One cell of a row, as text or as the JSON that a spreadsheet holds as text."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from classic.runtime.errors import UserError

# Above any model's context, at about a million tokens.
MAX_ROW_CHARACTERS = 4_000_000


class NotSkippable(UserError):
    """A fault in a row that stops the reading, however few rows have it: a limit passed, or an ambiguity."""


def is_missing(cell: object) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_blank(cell: object) -> bool:
    return not cell if isinstance(cell, (str, list, dict)) else is_missing(cell)


def as_text(cell: Any, column: str) -> str:
    if not isinstance(cell, str):
        if isinstance(cell, int | float) and not isinstance(cell, bool) and not is_missing(cell):
            return str(cell)
        raise UserError(f"{column!r} should hold text, but holds {'nothing' if is_missing(cell) else brief(cell)}.")
    if len(cell) > MAX_ROW_CHARACTERS:
        raise NotSkippable(f"{column!r} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
    if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
        raise UserError(f"{column!r} holds half of a Unicode character. The text was cut or wrongly escaped.")
    return cell


def parsed(cell: Any) -> Any:
    """The list or object that a cell's text spells, as JSON or as pandas prints it. Any other cell is unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(cell.strip())))  # Not a set, for example, which JSON lacks.
    return cell


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
