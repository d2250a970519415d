"""Recognise the shapes that people keep prompts, completions and preferences in."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data import columns as names
from rlhf.data.cells import NotSkippable, as_text, brief, is_blank, parsed
from rlhf.data.columns import Columns, Row, listing, normalise, one_of
from rlhf.data.example import Example, Kind, Message, assistant, is_trained, text_of
from rlhf.data.marks import has_no_weight, take_thumbs_down
from rlhf.data.messages import TEXT_ONLY, as_messages
from rlhf.data.paragraphs import has_paragraphs, take_paragraphs
from rlhf.data.rankings import has_ranking, take_ranking
from rlhf.data.tally import Tally
from rlhf.data.tools import are_listed_in, as_tools, calls_in_answer

_NEEDED = {
    "prompts": "a prompt column (prompt, question, instruction or messages)",
    "completions": "a prompt and a completion (or response, output or answer), or messages that end in one",
    "pairs": "chosen and rejected; or response_a, response_b and winner; or responses with scores or ranks",
}
_BOOKKEEPING = ("id", "source", "split", "margin", "weight")
_COMPLETION_COLUMNS = frozenset(names.COMPLETION)
_RARE_COLUMNS = frozenset((*names.MEDIA, *names.TOOLS, "chat_template_kwargs"))


def kind_of(row: Row) -> Kind:
    """The most that a row has to offer."""
    if has_ranking(row) or any(name in row for pair in names.PAIRS for name in pair):
        return "pairs"
    if any(name in row for name in (*names.COMPLETION, "text")):
        return "completions"
    conversation = next((as_messages(row[name], name) for name in names.CONVERSATION if name in row), None)
    return "completions" if conversation and conversation[-1]["role"] == "assistant" else "prompts"


class RowReader:
    """Takes the cells that it understands out of `row`, which leaves the other columns."""

    def __init__(self, row: Row, place: str, kind: Kind, columns: Columns, tally: Tally, keep_all: bool) -> None:
        """What teaches nothing is left out and counted in `tally`, unless `keep_all`."""
        self.given, self.row, self.place, self.kind = row, dict(row), place, kind
        self.columns, self.tally, self.keep_all = columns, tally, keep_all
        self.conversational = self.ends_with_prefill = False
        self.has_ranking, self.has_completion = has_ranking(row), not _COMPLETION_COLUMNS.isdisjoint(row)
        self.system = self.take_system("system") or self.take_system("system_prompt")
        self.template_kwargs: dict[str, Any] = {}
        if not _RARE_COLUMNS.isdisjoint(row):
            self.refuse_media()
            self.take_template_kwargs()

    def examples(self) -> Iterator[Example]:
        prompt = self.take_prompt()
        if self.kind != "prompts" and not self.keep_all and self.is_marked_as_bad(has_prompt=bool(prompt)):
            self.tally.dropped["rows marked as bad"] += 1
        elif self.kind == "pairs":
            yield from self.pairs(prompt)
        elif self.has_ranking and not self.has_completion:
            ranked = self.take_ranked()
            if self.kind == "prompts" or not self.drops("ties" if ranked[0][0] == ranked[-1][0] else None):
                yield from self.single(prompt, ranked[0][1])
        else:
            yield from self.single(prompt, self.take_completion(prompt))

    def single(self, prompt: list[Message] | None, reply: list[Message]) -> Iterator[Example]:
        prompt = self.whole_prompt(prompt, reply[:-1])
        if self.kind == "prompts":
            yield self.example(prompt, ())
            return
        reply = reply[-1:]
        if "weight" in reply[0] and not self.keep_all:  # The row ends at its last turn that is to be learned.
            last = max((index for index, each in enumerate(prompt) if is_trained(each)), default=0)
            if self.drops(None if last and not self.ends_with_prefill else "rows marked as bad"):
                return
            prompt, reply = prompt[:last], [prompt[last]]
            self.tally.remarks["the turns with a weight of 0 at the end are left off"] += 1
        elif any("weight" in message for message in prompt):
            self.tally.remarks["turns with a weight of 0 are left out of the loss"] += 1
        if not self.drops(None if text_of(reply).strip() else "empty replies"):
            yield self.example(prompt, (reply,))

    def pairs(self, prompt: list[Message] | None) -> Iterator[Example]:
        for (high, better), (low, worse) in itertools.combinations(self.take_ranked(), 2):
            context, chosen, rejected = _split_pair(better, worse)
            # Replies to a prompt that is given apart may go on for several turns. Whole conversations may not.
            answer_the_prompt = prompt and better[0]["role"] == worse[0]["role"] == "assistant"
            if not answer_the_prompt and any(each["role"] in ("user", "system") for each in chosen + rejected):
                if not self.drops("pairs that differ before the last reply"):
                    raise UserError("the two conversations differ before their last reply.")
            elif not is_trained(chosen[-1]) and self.drops("rows marked as bad"):
                continue
            elif not self.drops("ties" if high == low else _flaw(text_of(chosen), text_of(rejected))):
                yield self.example(self.whole_prompt(prompt, context), (chosen, rejected))

    def drops(self, reason: str | None) -> bool:
        if reason is None or self.keep_all:
            return False
        self.tally.dropped[reason] += 1
        return True

    def example(self, prompt: list[Message], replies: tuple[list[Message], ...]) -> Example:
        columns = self.row
        if self.kind == "prompts" or self.keep_all:
            # Reward functions get every column but the prompt and the completion, as in TRL.
            columns = {name: cell for name, cell in self.given.items() if name not in ("prompt", "completion")}
        elif "answer" in self.given:
            columns = columns | {"answer": self.given["answer"]}
        prefilled = self.ends_with_prefill and prompt[-1]["role"] == "assistant"
        if prefilled:
            self.tally.remarks["the prompt ends with the assistant's words, which the reply continues"] += 1
        if self.template_kwargs.get("tools") and are_listed_in(prompt[0], self.template_kwargs["tools"]):
            del self.template_kwargs["tools"]
            self.tally.remarks["the system prompt lists the tools, so the template does not list them again"] += 1
        unread = tuple(filter(columns.__contains__, self.row))
        return Example(
            self.place, prompt, replies, columns, self.conversational, unread, self.template_kwargs, prefilled
        )

    def lacking(self) -> UserError:
        return UserError(
            f"expected {_NEEDED[self.kind]}, but the columns are {listing(self.given)}. "
            "Name yours with --columns, as in --columns prompt=MY_COLUMN."
        )

    def take_system(self, name: str) -> str:
        if is_blank(cell := self.row.pop(name, None)):
            return ""
        if isinstance(cell, list):  # content parts
            cell = text_of(as_messages([{"role": "system", "content": cell}], name) or [])
        return as_text(cell, name)

    def refuse_media(self) -> None:
        for name in names.MEDIA:
            if not is_blank(parsed(self.row.get(name))):
                raise UserError(f"the row has {name!r}. {TEXT_ONLY}. To use its text alone, add --columns {name}=")

    def take_template_kwargs(self) -> None:
        if not is_blank(arguments := parsed(self.row.pop("chat_template_kwargs", None))):
            if not isinstance(arguments, Mapping):
                raise UserError(f"'chat_template_kwargs' should hold an object, but holds {brief(arguments)}.")
            self.template_kwargs = dict(arguments)
            if "tools" in arguments:
                self.row["tools"] = self.row.get("tools") or self.template_kwargs.pop("tools")
        for name in names.TOOLS:
            tools = [] if is_blank(self.row.get(name)) else as_tools(self.row[name], name)
            if tools is not None:
                self.row.pop(name, None)
            if tools:
                self.template_kwargs["tools"] = tools
                return

    def is_marked_as_bad(self, *, has_prompt: bool) -> bool:
        # Beside running text or a pair, a label is a class or the winner.
        is_running_text = "text" in self.row and not has_prompt
        return has_no_weight(self.row) or (not (self.has_ranking or is_running_text) and take_thumbs_down(self.row))

    def take_prompt(self) -> list[Message] | None:
        """The conversation so far, if a column of its own gives it. It may end with the reply."""
        row = self.row
        name = one_of(row, names.PROMPT, "prompt")
        if name is None or (self.kind == "completions" and not (self.has_ranking or self.has_completion)):
            name = one_of(row, names.CONVERSATION, "conversation") or name
        if name is None:
            last_resorts = (
                ("input", "history", "text") if self.kind == "prompts" and len(row) == 1 else ("input", "history")
            )
            if (name := next((each for each in last_resorts if each in row), None)) is None:
                return None

        cell = row.pop(name)
        if (messages := as_messages(cell, name)) is None:
            text = as_text(cell, name)
            messages = [{"role": "user", "content": take_paragraphs(row, text) if has_paragraphs(row) else text}]
            if self.kind == "prompts" and isinstance(row.get("messages"), list):  # It may have the system prompt.
                first = (as_messages(row["messages"][:1], "messages") or [assistant("")])[0]
                self.system = self.system or first["content"] * (first["role"] == "system")
        elif messages:
            self.conversational = not isinstance(cell, str)
            if messages[-1] == assistant(""):
                messages.pop()  # a transcript that ends "Assistant:"
            elif name in names.PROMPT and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
                self.ends_with_prefill = self.conversational = True
        if not any(message["content"].strip() for message in messages):
            raise UserError(f"the prompt in {name!r} is empty.")
        return self.take_history() + messages if "history" in row else messages

    def take_history(self) -> list[Message]:
        history = self.row.pop("history") or []
        if isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            roles = itertools.cycle(("user", "assistant"))  # Alpaca's [question, answer] pairs
            history = [{"role": next(roles), "content": text} for turn in history for text in turn]
        if (messages := as_messages(history, "history")) is None:
            raise UserError("'history' should hold messages, or [question, answer] pairs.")
        return messages

    def reply(self, cell: Any, name: str) -> list[Message]:
        """Messages that end with the assistant's. They may begin with the prompt."""
        if (messages := as_messages(cell, name)) is None:
            return [assistant(as_text(cell, name))]
        if not any(message["role"] == "assistant" for message in messages):
            raise UserError(f"{name!r} should end with a reply, but has no message from the assistant.")
        self.leave_off_unanswered(messages)
        return messages

    def leave_off_unanswered(self, messages: list[Message]) -> None:
        if messages[-1]["role"] != "assistant":
            self.tally.remarks["the messages after the assistant's last are left off"] += 1
        while messages[-1]["role"] != "assistant":
            messages.pop()

    def take_completion(self, prompt: list[Message] | None) -> list[Message]:
        row = self.row
        if self.kind == "prompts":
            if prompt is None:
                raise self.lacking()
            has_own_reply = prompt[-1]["role"] == "assistant" and len(prompt) > 1 and not self.ends_with_prefill
            return [prompt.pop() if has_own_reply else assistant("")]
        if self.has_completion and (name := one_of(row, names.COMPLETION, "completion")):
            return self.reply(row.pop(name), name)
        if prompt is None:
            if "text" not in row:
                raise self.lacking()
            return self.reply(row.pop("text"), "text")
        golds = [name for name in names.GOLD if not is_blank(row.get(name))] or [*row.keys() & {"answer"}]
        if golds and (prompt[-1]["role"] != "assistant" or self.ends_with_prefill):
            if calls := calls_in_answer(row[golds[0]], self.template_kwargs.get("tools", [])):
                del row[golds[0]]
                return [assistant("") | {"tool_calls": calls}]
            return self.reply(self.take_gold(golds[0]), golds[0])
        if not any(message["role"] == "assistant" for message in prompt[1:]):
            raise self.lacking()
        self.leave_off_unanswered(prompt)
        self.ends_with_prefill = False
        return [prompt.pop()]

    def take_gold(self, name: str) -> Any:
        gold = self.row.pop(name)
        if str(gold).isdecimal() and any(each in self.given and each not in self.row for each in names.CHOICES):
            raise NotSkippable(f"{name!r} is {gold}, which is not one of the choices' letters. Give a 'completion'.")
        gold = gold["text"] if isinstance(gold, Mapping) and "text" in gold and "role" not in gold else gold  # SQuAD's
        if not (isinstance(gold, list) and gold and isinstance(gold[0], str)):
            return gold
        if len(set(gold)) > 1:
            self.tally.remarks["there are several right answers, and the first is learned"] += 1
        return gold[0]

    def take_ranked(self) -> list[tuple[float, list[Message]]]:
        """Each reply with its merit, the best first."""
        if not (candidates := take_ranking(self.row)):
            raise self.lacking()
        return [(merit, self.reply(cell, name)) for merit, cell, name in candidates]

    def whole_prompt(self, prompt: list[Message] | None, context: list[Message]) -> list[Message]:
        """From the prompt's own column, the messages that came with the reply, and the system prompt's column."""
        if prompt is None:
            prompt = context or self.empty_prompt()
        elif context:
            self.ends_with_prefill = False
            said = {(message["role"], *message["content"].split()) for message in context}
            if all((each["role"], *each["content"].split()) in said for each in prompt if each["role"] != "system"):
                systems = [message for message in prompt if message["role"] == "system"]
                prompt = self.with_system(context, systems) if systems else context
            else:
                prompt = prompt + context
        self.conversational |= bool(context)
        return self.with_system(prompt, [{"role": "system", "content": self.system}]) if self.system.strip() else prompt

    def with_system(self, prompt: list[Message], systems: list[Message]) -> list[Message]:
        if prompt[0]["role"] != "system":
            return systems + prompt
        if prompt[0]["content"].strip() != systems[0]["content"].strip():
            self.tally.remarks["there are two system prompts, and the one among the messages is used"] += 1
        return prompt

    def empty_prompt(self) -> list[Message]:
        """Running text has no prompt. Nor has a pair, unless one of its other columns could be that."""
        texts = [
            name
            for name, cell in self.row.items()
            if isinstance(cell, str | list | dict) and normalise(name).rpartition("_")[2] not in _BOOKKEEPING
        ]
        is_running_text = "text" in self.given and "text" not in self.row
        has_none = is_running_text or "prompt" in self.columns.ignored or (self.has_ranking and not texts)
        if self.kind == "prompts" or not has_none:
            likely = max(texts, key=lambda name: len(str(self.row[name])), default="MY_COLUMN")
            raise UserError(
                f"no column is known to be the prompt. The columns are {listing(self.given)}. Name it, as in "
                f"--columns prompt={likely}"
                + ("." if self.kind == "prompts" else ", or give prompt= if there is none.")
            )
        if not is_running_text:
            self.tally.remarks["there is no prompt"] += 1
        return [{"role": "user", "content": ""}]


def _split_pair(first: list[Message], second: list[Message]) -> tuple[list[Message], list[Message], list[Message]]:
    """The messages that two conversations begin with, and the reply that each goes on with."""
    if len(first) == len(second) == 1:
        return [], first, second
    shared = 0
    for one, other in zip(first[:-1], second[:-1], strict=False):
        if one["role"] != other["role"] or text_of([one]) != text_of([other]):
            break
        shared += 1
    return first[:shared], _as_one_turn(first[shared:]), _as_one_turn(second[shared:])


def _as_one_turn(reply: list[Message]) -> list[Message]:
    """Transcripts sometimes have the assistant speak twice in a row."""
    if len(reply) > 1 and all(message == assistant(message["content"]) for message in reply):
        return [assistant("\n\n".join(message["content"] for message in reply))]
    return reply


def _flaw(chosen: str, rejected: str) -> str | None:
    if chosen.strip() == rejected.strip():
        return "identical pairs"
    return None if chosen.strip() and rejected.strip() else "pairs with an empty reply"
