"""Cells that hold text, chat messages or a transcript, as plain text and role-and-content messages."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data.columns import brief
from rlhf.data.example import Message
from rlhf.data.files import MAX_ROW_CHARACTERS

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "prompter": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "tool": "tool",
}
_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def is_missing(cell: object) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any, column: str) -> str:
    if isinstance(cell, int | float) and not isinstance(cell, bool) and not is_missing(cell):
        return str(cell)
    if isinstance(cell, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in cell):
        cell = "".join(str(part.get("text")) for part in cell)
    if not isinstance(cell, str):
        raise UserError(f"{column!r} should hold text, but holds {'nothing' if is_missing(cell) else brief(cell)}.")
    if len(cell) > MAX_ROW_CHARACTERS:
        raise UserError(f"{column!r} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
    if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
        raise UserError(f"{column!r} holds half of a Unicode character. The text was cut or wrongly escaped.")
    return cell


def as_messages(cell: Any, column: str) -> list[Message] | None:
    """The messages in a cell, or None where it holds plain text."""
    if isinstance(cell, str):
        if cell.lstrip().startswith("Human:") and "\n\nAssistant:" in cell:
            return _transcript(as_text(cell, column))
        if not _MESSAGES_AS_TEXT.match(cell):
            return None
        cell = _parse_list(cell, column)
    if isinstance(cell, Mapping):
        cell = cell.get("messages", [cell])
    if not isinstance(cell, list | tuple):
        return None
    return [_message(each, column) for each in cell]


def _message(given: Any, column: str) -> Message:
    fields = {str(key).strip().lower(): value for key, value in given.items()} if isinstance(given, Mapping) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if role is None:
        raise UserError(f"{column!r} should hold messages with a role and content, but holds {brief(given)}.")
    if (name := str(role).strip().lower()) not in _ROLES:
        raise UserError(f"{column!r} has the role {brief(role)}. Expected system, user, assistant or tool.")
    calls = {key: fields[key] for key in ("tool_calls", "tool_call_id", "name") if fields.get(key)}
    text = "" if content is None and calls else as_text(content, column)
    return {"role": _ROLES[name], "content": text, **calls}


def _transcript(text: str) -> list[Message]:
    _, *parts = _TURN.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[speaker.lower()], "content": content} for speaker, content in turns]


def _parse_list(text: str, column: str) -> Any:
    """Messages written into a spreadsheet's cell: as JSON, or as pandas prints them."""
    try:
        return json.loads(text) if text.lstrip("[{ \n").startswith('"') else ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise UserError(f"{column!r} looks like a list of messages, but is not valid JSON.") from None
