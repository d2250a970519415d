"""Read tool calls from a turn, in the model's own format. transformers parses them, and nothing is ever evaluated."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from classic.runtime.errors import UserError
from rlhf.data.example import Example, Message, assistant
from rlhf.model.chat.format import TAG_OR_CHARACTER, ChatFormat
from rlhf.types import Completion, Tokens, shared_length

_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}}
_TOOL = {"type": "function", "function": {"name": "tandem", "description": "A tool", "parameters": _PARAMETERS}}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "tandem", "arguments": {"word": "ferry"}}}
_ASKED = Example(
    "In a conversation with a tool", [{"role": "user", "content": "?"}], template_kwargs={"tools": [_TOOL]}
)
_CALLED = assistant("") | {"tool_calls": [_CALL]}
CONVERSATION_WITH_A_CALL = Example(
    _ASKED.place,
    [*_ASKED.prompt, _CALLED, {"role": "tool", "name": "tandem", "tool_call_id": _CALL["id"], "content": "nine"}],
    conversational=True,
    template_kwargs=_ASKED.template_kwargs,
)


class MalformedCall(ValueError):
    """A turn begins a tool call that cannot be read."""


class CallReader:
    def __init__(self, chat_format: ChatFormat) -> None:
        """Takes the first parser that reads back a call as the chat template writes it."""
        self.chat_format, call = chat_format, chat_format.turn(_ASKED, _CALLED)
        written = chat_format.continuation(call)
        for self._parser in _parsers(chat_format.tokenizer):
            with suppress(MalformedCall):
                calls = self._parse(written.prompt, written.tokens, [_TOOL]).get("tool_calls", ())
                if [each["function"] for each in calls] == [_CALL["function"]]:
                    break
        else:
            raise UserError(
                "There is no parser for this chat template's tool calls. Set the tokenizer's `response_template`, "
                "or give another template with --chat-template."
            )
        # What a call starts with and an answer does not: a tag, such as <tool_call>, or else all up to the name.
        answer = chat_format.turn(_ASKED, assistant("Yes")).text
        before_name = call.text[: call.text.index("tandem", len(call.prompt))]
        pieces, others = (TAG_OR_CHARACTER.findall(text[len(call.prompt) :]) for text in (before_name, answer))
        own = pieces[shared_length(pieces, others) :]
        self._tag = next((piece for piece in own if len(piece) > 1 and piece not in others), "")
        self._start = "".join("".join(own).split())

    def message(self, turn: Completion, prefix: Tokens, tools: list[dict[str, Any]]) -> Message | None:
        """The turn with its `tool_calls`, or None if it calls nothing. `prefix` is the end of its prompt."""
        text = self.chat_format.decode(turn.tokens, special=True).rpartition("</think>")[2]
        if self._tag not in text:
            return None
        with suppress(MalformedCall):
            if (message := self._parse(prefix, turn.tokens, tools)).get("tool_calls"):
                return message
        if self._tag or "".join(text.split()).startswith(self._start):
            raise MalformedCall
        return None

    def _parse(self, prefix: Tokens, tokens: Tokens, tools: list[dict[str, Any]]) -> Message:
        try:
            message = assistant("") | self._parser.parse_response(tokens, prefix=prefix, tools=tools)
            for call in message.get("tool_calls", ()):
                function = call["function"]
                function["arguments"] = function.get("arguments") or {}
                if not isinstance(function["name"], str) or not isinstance(function["arguments"], Mapping):
                    raise MalformedCall
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise MalformedCall from None
        return message | {"content": message["content"] or ""}


def _parsers(tokenizer: PreTrainedTokenizerBase) -> Iterator[PreTrainedTokenizerBase]:
    """With the tokenizer's own response template, with TRL's for this chat template, and with each of TRL's others."""
    from trl import chat_template_utils as trl

    parser = copy.copy(tokenizer)
    if getattr(parser, "response_template", None):
        yield parser
    with suppress(ValueError):
        yield trl.add_response_schema(parser)
    for name, template in vars(trl).items():
        if name.endswith("_template") and isinstance(template, dict):
            parser.response_template = template
            yield parser
