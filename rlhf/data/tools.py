"""Tool schemas and tool calls, in the form that transformers' chat templates expect."""

import re
from collections.abc import Mapping
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data.cells import brief, parsed
from rlhf.data.example import Message

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_SCHEMA_NAMES = {"input_schema": "parameters"}  # Anthropic's


def as_tools(cell: Any, column: str) -> list[dict[str, Any]] | None:
    """The schemas in a cell, or None where a column of this name holds something else."""
    tools = parsed(cell)
    if isinstance(tools, str) and tools.replace(" ", "").replace("\n", "").startswith("[{"):
        raise UserError(f"{column!r} looks like a list of tools, but is not valid JSON.")
    tools = [parsed(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(map(_is_object, tools)):
        return None
    # Gemini nests its functions one level down.
    nested = [tool.get("functionDeclarations") or tool.get("function_declarations") or [tool] for tool in tools]
    return [_schema(tool, column) for group in nested for tool in group]


def _schema(tool: Mapping[str, Any], column: str) -> dict[str, Any]:
    if isinstance(tool.get("function"), Mapping) and isinstance(tool["function"].get("name"), str):
        return dict(tool)
    if not isinstance(tool.get("name"), str):
        raise UserError(f"each tool in {column!r} should have a name, but one is {brief(tool)}.")
    function = {_SCHEMA_NAMES.get(key, key): value for key, value in tool.items() if key != "type"}
    by_name = function.get("parameters")
    if isinstance(by_name, Mapping) and "properties" not in by_name and all(map(_is_object, by_name.values())):
        function["parameters"] = {"type": "object", "properties": by_name}  # xLAM leaves this level out.
    return {"type": "function", "function": function}


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping)


def are_listed_in(message: Message, tools: list[dict[str, Any]]) -> bool:
    """Whether it is a system prompt that spells out all of their schemas, as in Hermes' data."""
    if message["role"] != "system":
        return False
    listed = set(re.findall(r"""["']name["']: ?["']([^"']+)""", message["content"]))
    return all(tool["function"]["name"] in listed for tool in tools)


def as_calls(cell: Any, column: str) -> list[dict[str, Any]]:
    calls = parsed(cell)
    return [_call(parsed(call), column) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any, column: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call in {column!r} should have a name and arguments, but is {brief(call)}.")
    # OpenAI keeps arguments as JSON text, which most templates would quote a second time.
    arguments: Any = next((parsed(function[key]) for key in _ARGUMENTS if function.get(key)), {})
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise UserError(f"a tool call in {column!r} has arguments that are not valid JSON: {brief(arguments)}.")
    others = {key: value for key, value in call.items() if key not in ("type", "function", "name", *_ARGUMENTS)}
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}} | others


def calls_in_answer(cell: Any, tools: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """The calls that a gold answer spells as JSON, if it calls nothing but the row's own tools."""
    try:
        calls = as_calls(cell, "answer")
    except UserError:
        return None
    names = {tool["function"]["name"] for tool in tools}
    return calls if calls and all(call["function"]["name"] in names for call in calls) else None


def without_arrow_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every call and schema the keys of all the others, as nulls, which a template would print."""
    for name, cell in row.items():
        first = cell[0] if isinstance(cell, list) and cell and isinstance(cell[0], dict) else {}
        has_calls = "tool_calls" in first or any(isinstance(first.get(key), list) for key in ("content", "parts"))
        if has_calls or name in ("tools", "functions", "chat_template_kwargs"):
            row[name] = _without_nulls(cell)
    return row


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
