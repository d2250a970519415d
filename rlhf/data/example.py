"""A row of data, whatever shape it came in."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Message = dict[str, Any]
Kind = Literal["prompts", "completions", "pairs"]


@dataclass(frozen=True)
class Example:
    """A prompt, with no reply, one reply, or a chosen and a rejected one."""

    place: str
    """Where it came from, as messages should say it: "train.csv, line 3"."""
    prompt: list[Message]
    replies: tuple[str, ...] = ()
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, which reward functions receive."""
    conversational: bool = False
    """Whether the prompt was given as messages. Reward functions then receive messages, as in TRL."""
    unread: tuple[str, ...] = ()
    """The columns that gave nothing to the prompt or the replies."""

    def answered(self, reply: str) -> list[Message]:
        return [*self.prompt, {"role": "assistant", "content": reply}]

    def with_suffix(self, suffix: str) -> "Example":
        if not suffix:
            return self
        *earlier, last = self.prompt
        return replace(self, prompt=[*earlier, last | {"content": f"{last['content']} {suffix}"}])

    @property
    def given_prompt(self) -> str | list[Message]:
        return self.prompt if self.conversational else self.prompt[-1]["content"]

    def prompt_key(self) -> int:
        """The same for every row with this prompt. Rows with an empty prompt go by their replies."""
        texts = [message["content"].strip() for message in self.prompt]
        text = "\0".join(texts if any(texts) else sorted(self.replies))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    def as_row(self) -> dict[str, Any]:
        names = ("chosen", "rejected") if len(self.replies) == 2 else ("completion",)
        row = {"prompt": self.prompt, **dict(zip(names, self.replies, strict=False))}
        return row | {name: self.columns[name] for name in self.unread if name not in row}
