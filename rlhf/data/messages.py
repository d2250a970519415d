"""Chat messages in any provider's form, as the messages that chat templates take. No field is left behind."""

import json
import re
from collections.abc import Mapping
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data.cells import as_text, brief, is_blank, parsed
from rlhf.data.example import REASONING_FIELDS, Message
from rlhf.data.tools import as_calls

TEXT_ONLY = "Only text can be trained on or scored"

_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's and ms-swift's, whose text is the call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response", "ipython"), "tool"),
}
_CONTENT_FIELDS = ("content", "value", "parts", "text", "refusal")
_WEIGHT_FIELDS = ("weight", "train", "training", "loss")
_MEDIA_FIELDS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_RESULT_PARTS = ("functionResponse", "function_response")
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def as_messages(cell: Any, column: str) -> list[Message] | None:
    """The messages in a cell, or None where it holds plain text."""
    if isinstance(cell, str):
        if "\n\nAssistant:" in cell and cell.lstrip().startswith("Human:"):
            return _transcript(as_text(cell, column))
        if not _MESSAGES_AS_TEXT.match(cell):
            return None
        if isinstance(cell := parsed(cell), str):
            raise UserError(f"{column!r} looks like a list of messages, but is not valid JSON.")
    if isinstance(cell, Mapping):
        if beside := [key for key in cell if "messages" in cell and key != "messages" and not is_blank(cell[key])]:
            raise UserError(f"{column!r} has {brief(beside[0])} beside its messages. Make that a column of the row.")
        cell = cell.get("messages", [cell])
    if not isinstance(cell, list | tuple):
        return None
    messages: list[Message] = []
    for given in cell:
        if _is_plain(given):
            messages.append({"role": given["role"], "content": as_text(given["content"], column)})
        else:
            _add_message(messages, given, column)
    return messages


def _is_plain(given: Any) -> bool:
    """Nearly every message is, and is read much sooner for it."""
    return (
        isinstance(given, dict)
        and len(given) == 2
        and given.get("role") in ("user", "assistant", "system")
        and isinstance(given.get("content"), str)
    )


def _add_message(messages: list[Message], given: Any, column: str) -> None:
    items = given.items() if isinstance(given, Mapping) else ()
    fields = {str(key).strip().lower(): value for key, value in items if value is not None}
    if (speaker := fields.pop("role", None) or fields.pop("from", None)) is None:
        raise UserError(f"{column!r} should hold messages with a role and content, but holds {brief(given)}.")
    if (role := str(speaker).strip().lower().replace("-", "_")) not in _ROLES:
        raise UserError(f"{column!r} has the role {brief(speaker)}. Expected system, user, assistant or tool.")
    content = next((fields.pop(name) for name in _CONTENT_FIELDS if name in fields), None)
    if role in _CALL_ROLES:
        content, fields["tool_calls"] = "", content
    message = {"role": _ROLES[role], "content": ""} | _other_fields(fields, column)

    if message["role"] == "tool" and isinstance(content, Mapping | list) and not _are_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        results = [result for part in content if (result := _add_part(message, part, column))]
        messages += results
        if results and not message["content"]:
            return
    elif content is not None or not (message["role"] == "tool" or message.keys() & {"tool_calls", *REASONING_FIELDS}):
        message["content"] = as_text(content, column)

    if role in _CALL_ROLES and messages and messages[-1]["role"] == "assistant":  # They make up one turn.
        calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
        messages[-1] = message | messages[-1] | {"tool_calls": calls}
    elif message["role"] == "tool" and _WRAPPED_RESULT.fullmatch(message["content"]):  # The template adds the tags.
        messages += [message | {"content": text} for text in filter(None, _WRAPPED_RESULT.split(message["content"]))]
    else:
        messages.append(message)


def _other_fields(fields: dict[str, Any], column: str) -> dict[str, Any]:
    """Calls and marks of quality get one spelling. Every other field goes to the chat template as it is."""
    fields = {name: value for name, value in fields.items() if not is_blank(value)}
    if media := fields.keys() & _MEDIA_FIELDS:
        raise UserError(f"a message in {column!r} has {min(media)!r}. {TEXT_ONLY}.")
    calls = [call for name in ("tool_calls", "function_call") for call in as_calls(fields.pop(name, []), column)]
    if calls:
        fields["tool_calls"] = calls
    marks = {name: str(fields.pop(name)).lower() for name in _WEIGHT_FIELDS if name in fields}
    for name, mark in marks.items():
        if mark in ("0", "0.0", "false"):
            fields["weight"] = 0
        elif mark not in ("1", "1.0", "true"):
            raise UserError(f"a message's {name!r} in {column!r} should be 0 or 1, but is {brief(mark)}.")
    return fields


def _are_parts(content: Any) -> bool:
    """A tool's result may be content parts, or any JSON of its own."""
    return isinstance(content, list) and any(
        isinstance(part, Mapping)
        and (part.get("type") in (*_TEXT_PARTS, *_MEDIA_FIELDS) or part.keys() & _RESULT_PARTS)
        for part in content
    )


def _add_part(message: Message, part: Any, column: str) -> Message | None:
    """Add one part of a content list to its message. A tool's result is returned, as a message of its own."""
    if not isinstance(part, Mapping):
        part = {"text": part}
    kind = part.get("type") or ("thinking" if part.get("thought") else "text")
    if call := part if kind == "tool_use" else part.get("functionCall") or part.get("function_call"):
        message["tool_calls"] = message.get("tool_calls", []) + as_calls(call, column)
    elif kind == "tool_result":
        return _result({"tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}, column)
    elif result := part.get("functionResponse") or part.get("function_response"):
        return _result({"name": result.get("name"), "content": result.get("response")}, column)
    else:
        text = next((part[key] for key in (kind, "text", "value", "content") if part.get(key) is not None), None)
        if text is None or kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise UserError(f"a message in {column!r} has the part {brief(part)}. {TEXT_ONLY}.")
        field = "content" if kind in _TEXT_PARTS else "reasoning_content"
        message[field] = message.get(field, "") + as_text(text, column)
    return None


def _result(fields: dict[str, Any], column: str) -> Message:
    found: list[Message] = []
    _add_message(found, {"role": "tool"} | fields, column)
    return found[0]


def _transcript(text: str) -> list[Message]:
    _, *parts = _TURN.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[speaker.lower()], "content": content} for speaker, content in turns]
