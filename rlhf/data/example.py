"""A row of data, whatever shape it came in."""

import json
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Literal

Message = dict[str, Any]
Kind = Literal["prompts", "completions", "pairs", "starts"]

# Data sets and chat templates each use one of these names for the assistant's reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CONTENT = itemgetter("content")


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def reasoning_of(message: Message) -> str:
    return next((message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)), "")


def is_trained(message: Message) -> bool:
    """Whether it is a turn of the assistant's that the data does not mark as one to leave out of the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def text_of(messages: list[Message]) -> str:
    """All that the messages say, with their reasoning and tool calls, for comparing, measuring and showing."""
    if len(messages) == 1 and len(messages[0]) == 2:
        return messages[0]["content"]
    paragraphs = []
    for message in messages:
        if reasoning := reasoning_of(message):
            paragraphs.append(f"<think>\n{reasoning}\n</think>")
        paragraphs.append(message["content"])
        paragraphs += [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n\n".join(filter(None, paragraphs))


@dataclass(frozen=True)
class Example:
    """A prompt, with no reply, one reply, or a chosen and a rejected one."""

    place: str
    """Where it came from, as messages should say it: "train.csv, line 3"."""
    prompt: list[Message]
    replies: tuple[list[Message], ...] = ()
    """A reply is usually one message. In a pair it can be several, such as a tool call, its result and an answer."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, which reward functions receive."""
    conversational: bool = False
    """Whether the prompt was given as messages. Reward functions then receive messages, as in TRL."""
    unread: tuple[str, ...] = ()
    """The columns that gave nothing to the prompt or the replies."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own arguments for the chat template, `tools` among them."""
    prefilled: bool = False
    """Whether the prompt ends with the start of the assistant's message, which a reply continues."""
    suffix: str = ""
    """What --prompt-suffix has added to the user's last message."""
    has_prompt: bool = True
    """False for a row that only an environment can make a prompt of. `prompt` then just tells the rows apart."""

    def answered(self, reply: list[Message]) -> list[Message]:
        if not self.prefilled:
            return self.prompt + reply
        *earlier, start = self.prompt
        return [*earlier, start | reply[0] | {"content": start["content"] + reply[0]["content"]}, *reply[1:]]

    def with_suffix(self, suffix: str) -> "Example":
        """Add to the user's last message, which a prefill or a tool's result may follow."""
        if not suffix:
            return self
        prompt = self.prompt.copy()
        last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=-1)
        prompt[last] = prompt[last] | {"content": f"{prompt[last]['content']} {suffix}"}
        return replace(self, prompt=prompt, suffix=suffix)

    @property
    def given_prompt(self) -> str | list[Message]:
        return self.prompt if self.conversational else self.prompt[-1]["content"]

    @property
    def is_running_text(self) -> bool:
        """Whether it has no prompt, and so is no conversation."""
        return not any(map(_CONTENT, self.prompt))

    def as_row(self, *, other_columns: bool = True) -> dict[str, Any]:
        """In TRL's columns. A reply that is only text is shown as text."""
        row: dict[str, Any] = {"prompt": self.prompt}
        names = ("chosen", "rejected") if len(self.replies) == 2 else ("completion",)
        for name, reply in zip(names, self.replies, strict=False):
            row[name] = reply[0]["content"] if len(reply) == 1 and len(reply[0]) == 2 else reply
        for name, value in self.template_kwargs.items():
            (row if name == "tools" else row.setdefault("chat_template_kwargs", {}))[name] = value
        for name in self.unread if other_columns else ():
            row.setdefault(name, self.columns[name])
        return row
