"""Make sure that the chat template shows the model all of each row, and find one that does if it does not.

Rendering every row would be slow, so one row of each form is rendered, with a marker added to each of its parts.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import note
from rlhf.data.example import REASONING_FIELDS, Example, Message, is_trained
from rlhf.data.table import ExampleTable
from rlhf.data.tally import MAX_UNUSABLE_SHARE, Tally
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.templates import Alternative, alternatives
from rlhf.model.chat.views import View

_KNOWN_FIELDS = ("role", "content", "tool_calls", "weight", *REASONING_FIELDS)


class Finding(NamedTuple):
    """What one template does with rows of one form."""

    problem: str = ""
    """Why it cannot be used for them, if it cannot."""
    repairs: int = 0
    unused: tuple[str, ...] = ()
    """The parts that it leaves out, and that they can do without."""


@dataclass
class Forms:
    """Examples sorted by what a template could treat differently: their roles, fields and arguments."""

    chat_format: ChatFormat
    view: View
    frozen: bool = False
    """Whether the model only scores. Then it is enough that it sees the replies and the system prompt."""
    firsts: dict[Hashable, Example] = field(default_factory=dict)
    counts: Counter[Hashable] = field(default_factory=Counter)

    def add(self, example: Example) -> None:
        self.counts[form := form_of(example)] += 1
        self.firsts.setdefault(form, example)

    def best_template(self) -> tuple[ChatFormat, dict[Hashable, Finding]]:
        """The one that fails the fewest rows, then has the fewest changes, and then needs the fewest repairs."""
        best = Alternative(self.chat_format, "", 0)
        own = findings = {form: self._probe(self.chat_format, form) for form in self.firsts}
        rank = (self._failed_rows(own), 0, max((each.repairs for each in own.values()), default=0))
        hardest_first = sorted(own, key=lambda form: (not own[form].problem, -own[form].repairs, -self.counts[form]))
        for other in alternatives(self.chat_format, self.firsts.values(), frozen=self.frozen) if any(rank) else ():
            if (0, other.changes, 0) >= rank:
                break
            found, failed, repairs = {}, 0, 0
            for form in hardest_first:
                found[form] = self._probe(other.chat_format, form)
                failed += self.counts[form] * bool(found[form].problem)
                repairs = max(repairs, found[form].repairs)
                if (failed, other.changes, repairs) >= rank or failed > MAX_UNUSABLE_SHARE * self.counts.total():
                    break
            else:
                best, findings, rank = other, found, (failed, other.changes, repairs)
        if best.description:
            reason = own[hardest_first[0]].problem or "The chat template starts or ends a turn wrongly for training."
            note(f"{reason} Using {best.description} instead.")
        return best.chat_format, findings

    def _failed_rows(self, findings: dict[Hashable, Finding]) -> int:
        return sum(self.counts[form] for form, finding in findings.items() if finding.problem)

    def _probe(self, chat_format: ChatFormat, form: Hashable) -> Finding:
        example = self.firsts[form]
        markers = _Markers(self.view, self.frozen)
        try:
            turns = self.view.turns(chat_format, markers.added_to(example))
        except UserError as error:
            return Finding(f"{str(error).rstrip('.')}.")
        text = "".join(turn.text for turn in turns)
        absent = [part for marker, part in markers.parts.items() if marker not in text]
        if lost := [name for name, needed in absent if needed]:
            culprit = "the chat template" if chat_format.is_chat else "text with no chat template"
            return Finding(f"{example.place}: {culprit} leaves out {' and '.join(dict.fromkeys(lost))}.")
        template = str(chat_format.tokenizer.chat_template) if chat_format.is_chat else ""
        unmarked = {name: f"the argument {name!r}" for name in chat_format.template_kwargs} | markers.unmarked
        unused = [name for name, _ in absent]
        unused += [
            described for name, described in unmarked.items() if name not in template or name in REASONING_FIELDS
        ]
        return Finding("", max((turn.repairs for turn in turns), default=0), tuple(dict.fromkeys(unused)))


def cover(chat_format: ChatFormat, view: View, *tables: ExampleTable) -> tuple[ChatFormat, list[ExampleTable]]:
    """A chat_format that keeps all of the rows, and the tables without the few rows that no template can render."""
    forms = Forms(chat_format, view)
    for table in tables:
        for example in table:
            forms.add(example)
    chat_format, findings = forms.best_template()
    say_unused(findings.values(), "The chat template" if chat_format.is_chat else "Text with no chat template")
    if not (failed := {form: finding.problem for form, finding in findings.items() if finding.problem}):
        return chat_format, list(tables)

    tally = Tally()
    for form, problem in failed.items():
        tally.add_unusable(f"{problem} Give a template that suits the data with --chat-template.", forms.counts[form])
    tally.refuse_if_many_unusable(forms.counts.total())
    note(" ".join(tally.sentences()))
    return chat_format, [
        table.select(np.array([form_of(each) not in failed for each in table], bool)) for table in tables
    ]


def say_unused(findings: Iterable[Finding], subject: str) -> None:
    if unused := dict.fromkeys(part for finding in findings for part in finding.unused):
        note(f"{subject} does not use {', '.join(unused)}.")


def form_of(example: Example) -> Hashable:
    def shape(message: Message) -> Hashable:
        content = message["content"]
        outline = message["role"], not content, "</think>" in content
        return outline if len(message) == 2 else (*outline, *message, len(message.get("tool_calls", ())))

    arguments = [(name, value if isinstance(value, bool) else None) for name, value in example.template_kwargs.items()]
    tool_fields = frozenset(tuple(tool["function"]) for tool in example.template_kwargs.get("tools", ()))
    may_be_formatted = (
        example.prompt[-1]["content"].lstrip().startswith(("<", "[")) and example.prompt[-1]["content"][:4]
    )
    conversations = [tuple(map(shape, messages)) for messages in (example.prompt, *example.replies)]
    return *conversations, *arguments, tool_fields, example.prefilled, may_be_formatted


@dataclass
class _Markers:
    view: View
    frozen: bool
    parts: dict[str, tuple[str, bool]] = field(default_factory=dict)
    """For each marker, the part that it is in, and whether the row is wrong without that part."""
    unmarked: dict[str, str] = field(default_factory=dict)
    """The names of fields and arguments that cannot carry a marker, with their descriptions."""

    def new(self, part: str, needed: bool) -> str:
        marker = f"tandem{len(self.parts)}x"
        self.parts[marker] = part, needed
        return marker

    def added_to(self, example: Example) -> Example:
        arguments = dict(example.template_kwargs)
        self.unmarked |= {name: f"the argument {name!r}" for name in arguments if name != "tools"}
        if "tools" in arguments:
            arguments["tools"] = [self._renamed(tool, "the tools", not self.frozen) for tool in arguments["tools"]]
        learns_history = self.view.kind == "completions"
        prompt = [self._message(each, False, learns_history and is_trained(each)) for each in example.prompt]
        replies = tuple([self._message(each, True, is_trained(each)) for each in reply] for reply in example.replies)
        return replace(example, prompt=prompt, replies=replies, template_kwargs=arguments)

    def _message(self, message: Message, in_reply: bool, is_learned: bool) -> Message:
        role, marked = message["role"], dict(message)
        needed = in_reply or role == "system" or not self.frozen
        # Most templates for reasoning models hide the reasoning of past turns, in use as in training.
        reasoning = ("the reasoning", True) if is_learned else ("the reasoning of earlier turns", False)
        if role == "assistant" and "</think>" in marked["content"]:
            marked["content"] = marked["content"].replace("</think>", f"{self.new(*reasoning)}</think>", 1)
        if marked["content"]:
            part = {"system": "the system prompt", "tool": "the tools' results"}.get(role, f"the {role}'s text")
            marked["content"] += self.new(part + " beside a tool call" * ("tool_calls" in message), needed)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, needed) for call in message["tool_calls"]]
        markers: dict[str, str] = {}  # The same reasoning may be there under two names.
        for name, value in message.items():
            if name in REASONING_FIELDS and isinstance(value, str):
                markers[value] = markers.get(value) or self.new(*reasoning)
                marked[name] += markers[value]
            elif name not in _KNOWN_FIELDS or name in REASONING_FIELDS:
                description = f"the field {name!r} of the {role}'s messages"
                if name == "name" and role != "tool" and isinstance(value, str):
                    marked[name] += self.new(description, False)
                else:
                    self.unmarked[name] = description
        return marked

    def _call(self, call: dict[str, Any], needed: bool) -> dict[str, Any]:
        call = self._renamed(call, "the tool calls", needed)
        if isinstance(arguments := call["function"]["arguments"], dict):
            call["function"]["arguments"] = arguments | {"marker": self.new("the tool calls", needed)}
        return call

    def _renamed(self, tool: dict[str, Any], part: str, needed: bool) -> dict[str, Any]:
        return tool | {"function": tool["function"] | {"name": tool["function"]["name"] + self.new(part, needed)}}
