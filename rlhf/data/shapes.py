"""Recognise the shapes that people keep prompts, completions and preferences in."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data import columns as names
from rlhf.data.columns import brief, listing, normalise
from rlhf.data.example import Example, Kind, Message
from rlhf.data.messages import as_messages, as_text, is_missing

Row = dict[str, Any]
_Reply = str | list[Message]

MAX_RANKED_REPLIES = 64
_WINNERS = {"a": 0, "b": 1, "model_a": 0, "model_b": 1, "response_a": 0, "response_b": 1}
_TIES = ("tie", "tie_(bothbad)", "both_bad", "both", "neither", "equal", "draw")
_NEEDED = {
    "prompts": "a prompt column (prompt, question, instruction or messages)",
    "completions": "a prompt and a completion (or response, output or answer), or messages that end in one",
    "pairs": "chosen and rejected; or response_a, response_b and winner; or responses with scores or ranks",
}


def kind_of(row: Row) -> Kind:
    """The most that a row has to offer."""
    if _has_pair(row) or any(name in row for pair in names.PAIRS for name in pair):
        return "pairs"
    if any(name in row for name in (*names.COMPLETION, "text")):
        return "completions"
    conversation = next((as_messages(row[name], name) for name in names.CONVERSATION if name in row), None)
    return "completions" if conversation and conversation[-1]["role"] == "assistant" else "prompts"


def examples_in(row: Row, kind: Kind, place: str, dropped: Counter[str] | None) -> Iterator[Example]:
    """The examples in a row. Those that teach nothing are counted in `dropped`, or kept if it is None."""
    reader = _RowReader(dict(row), tuple(row), kind)
    given = reader.take_prompt()

    def example(prompt: list[Message], replies: tuple[str, ...]) -> Example:
        # Reward functions get every column but the prompt and the completion, as in TRL.
        for_rewards = kind == "prompts" or dropped is None
        used = {name: row[name] for name in row if for_rewards and name not in ("prompt", "completion")}
        return Example(place, prompt, replies, used | reader.row, reader.conversational, tuple(reader.row))

    if kind != "pairs":
        from_pair = _has_pair(row) and not any(name in row for name in names.COMPLETION)
        reply = reader.take_ranked()[0][1] if from_pair else reader.take_completion(given)
        prompt, texts = reader.join(given, [reply])
        if kind == "completions" and dropped is not None and not texts[0].strip():
            dropped["empty replies"] += 1
        else:
            yield example(prompt, () if kind == "prompts" else texts)
        return

    for (high, better), (low, worse) in itertools.combinations(reader.take_ranked(), 2):
        try:
            prompt, texts = reader.join(given, [better, worse])
        except _Diverging:
            if dropped is None:
                raise
            dropped["pairs that differ before the last reply"] += 1
            continue
        flaw = "ties" if high == low else _flaw(*texts)
        if flaw and dropped is not None:
            dropped[flaw] += 1
        else:
            yield example(prompt, texts)


def _flaw(chosen: str, rejected: str) -> str | None:
    if chosen.strip() == rejected.strip():
        return "identical pairs"
    return None if chosen.strip() and rejected.strip() else "pairs with an empty reply"


def _has_pair(row: Row) -> bool:
    pairs = (*names.PAIRS, *(contest[:2] for contest in names.CONTESTS))
    if any(first in row and second in row for first, second in pairs):
        return True
    lists = [row[name] for name in names.CANDIDATES if isinstance(row.get(name), list)]
    return bool(lists) and (
        any(name in row for name in (*names.SCORES, *names.RANKS))
        or any(isinstance(item, Mapping) and _merit(item) is not None for item in lists[0])
    )


@dataclass
class _RowReader:
    """Takes the cells that it understands out of `row`, which leaves the other columns."""

    row: Row
    given_columns: tuple[str, ...]
    kind: Kind
    conversational: bool = False

    def __post_init__(self) -> None:
        self.system = self.optional_text("system") or self.optional_text("system_prompt")

    def lacking(self) -> UserError:
        return UserError(
            f"expected {_NEEDED[self.kind]}, but the columns are {listing(self.given_columns)}. "
            "Name yours with --columns, as in --columns prompt=MY_COLUMN."
        )

    def one_of(self, choices: Sequence[str], role: str) -> str | None:
        present = [name for name in choices if name in self.row]
        present = [name for name in present if self.row[name] is not None] or present[:1]
        if len(present) > 1 and present[0] != choices[0]:
            raise UserError(
                f"either of {listing(present)} could be the {role}. Choose, as in --columns {choices[0]}={present[0]}."
            )
        return present[0] if present else None

    def optional_text(self, name: str) -> str:
        cell = self.row.pop(name, None)
        return "" if is_missing(cell) else as_text(cell, name)

    def take_prompt(self) -> list[Message] | None:
        """The conversation so far, if a column of its own gives it. It may end with the reply."""
        row = self.row
        if isinstance(gold := row.get("reward_model"), Mapping) and "ground_truth" in gold:  # verl
            row.setdefault("answer", gold["ground_truth"])
        name = self.one_of(names.PROMPT, "prompt")
        has_reply_column = _has_pair(row) or any(each in row for each in names.COMPLETION)
        if name is None or (self.kind == "completions" and not has_reply_column):
            name = self.one_of(names.CONVERSATION, "conversation") or name
        if name is None:
            name = next((each for each in ("input", "history") if each in row), None)
        if name is None:
            return None

        cell = row.pop(name)
        messages = as_messages(cell, name)
        self.conversational = messages is not None and not isinstance(cell, str)
        if messages is None:
            parts = [as_text(cell, name)]
            parts += [
                self.optional_text(each)
                for each in names.PROMPT_EXTRAS
                if each != name and not isinstance(row.get(each), list | Mapping)
            ]
            text = "\n\n".join(filter(None, parts))
            if not text.strip():
                raise UserError(f"the prompt in {name!r} is empty.")
            return [*self.take_history(), {"role": "user", "content": text}]
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()  # a transcript that ends "Assistant:"
        if not any(message["content"].strip() for message in messages):
            raise UserError(f"the prompt in {name!r} is empty.")
        return [*self.take_history(), *messages]

    def take_history(self) -> list[Message]:
        history = self.row.pop("history", None) or []
        if isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            roles = itertools.cycle(("user", "assistant"))  # Alpaca's [question, answer] pairs
            history = [{"role": next(roles), "content": text} for turn in history for text in turn]
        if (messages := as_messages(history, "history")) is None:
            raise UserError("'history' should hold messages, or [question, answer] pairs.")
        return messages

    def reply(self, cell: Any, name: str) -> _Reply:
        return as_messages(cell, name) or as_text(cell, name)

    def take_completion(self, prompt: list[Message] | None) -> _Reply:
        if prompt and prompt[-1]["role"] == "assistant" and not self.one_of(names.COMPLETION, "completion"):
            return [prompt.pop()]
        if self.kind == "prompts":
            if prompt is None:
                raise self.lacking()
            return ""
        if name := self.one_of(names.COMPLETION, "completion"):
            return self.reply(self.row.pop(name), name)
        if prompt and "answer" in self.row:
            return self.reply(self.row["answer"], "answer")
        if prompt is None and "text" in self.row:
            return self.reply(self.row.pop("text"), "text")
        raise self.lacking()

    def take_ranked(self) -> list[tuple[float, _Reply]]:
        """Each reply with its merit, the best first."""
        return sorted(self.take_candidates(), key=lambda candidate: -candidate[0])

    def take_candidates(self) -> list[tuple[float, _Reply]]:
        row = self.row
        for pair in names.PAIRS:
            if all(name in row for name in pair):
                return [(-rank, self.reply(row.pop(name), name)) for rank, name in enumerate(pair)]
        for first, second, label_names, labels in names.CONTESTS:
            if first in row and second in row and (label := self.one_of(label_names, "winner")):
                winner = _winner(row.pop(label), label, labels or _WINNERS)
                return [(i == winner, self.reply(row.pop(name), name)) for i, name in enumerate((first, second))]
        if _has_pair(row) and (name := self.one_of(names.CANDIDATES, "replies")):
            return self.take_list(name)
        raise self.lacking()

    def take_list(self, name: str) -> list[tuple[float, _Reply]]:
        items = self.row.pop(name)
        if not 2 <= len(items) <= MAX_RANKED_REPLIES:
            raise UserError(f"{name!r} should hold 2 to {MAX_RANKED_REPLIES} replies, but holds {len(items)}.")
        if column := self.one_of((*names.SCORES, *names.RANKS), "scores"):
            numbers = self.row.pop(column)
            if not isinstance(numbers, list) or len(numbers) != len(items):
                raise UserError(f"{column!r} should hold one number for each of the {len(items)} replies.")
            merits = [_number(each, column) * (-1 if column in names.RANKS else 1) for each in numbers]
        else:
            merits = [_number(_merit(item) if isinstance(item, Mapping) else None, name) for item in items]
        text_keys = (*names.COMPLETION, "answer", "text", "content")
        cells = [
            next((item[key] for key in text_keys if key in item), item) if isinstance(item, Mapping) else item
            for item in items
        ]
        return [(merit, self.reply(cell, name)) for merit, cell in zip(merits, cells, strict=True)]

    def join(self, prompt: list[Message] | None, replies: Sequence[_Reply]) -> tuple[list[Message], tuple[str, ...]]:
        """The whole prompt, and each reply's text. A reply given as a conversation may hold the prompt."""
        contexts, texts = [], []
        for reply in replies:
            if isinstance(reply, str):
                reply = [{"role": "assistant", "content": reply}]
            elif reply[-1]["role"] != "assistant":
                raise UserError(f"a reply should end with the assistant's message, not the {reply[-1]['role']}'s.")
            contexts.append(reply[:-1])
            texts.append(reply[-1]["content"])
        if contexts[0] != contexts[-1]:
            # Transcripts sometimes have the assistant speak twice in a row, and differ from its first turn.
            shared = next(
                (i for i, (a, b) in enumerate(zip(*contexts, strict=False)) if a != b),
                min(map(len, contexts)),
            )
            if any(message["role"] != "assistant" for context in contexts for message in context[shared:]):
                raise _Diverging("the two conversations differ before their last reply.")
            texts = [
                "\n\n".join([*(message["content"] for message in context[shared:]), text])
                for context, text in zip(contexts, texts, strict=True)
            ]
            contexts = [contexts[0][:shared]]
        self.conversational |= bool(contexts[0])
        return self.with_system(self.merge(prompt, contexts[0])), tuple(texts)

    def merge(self, prompt: list[Message] | None, context: list[Message]) -> list[Message]:
        if prompt is None:
            return context or self.empty_prompt()
        said = {message["content"].strip() for message in context}
        if all(message["content"].strip() in said for message in prompt if message["role"] != "system"):
            has_system = context[:1] and context[0]["role"] == "system"
            return context if has_system else [each for each in prompt if each["role"] == "system"] + context
        return prompt + context

    def empty_prompt(self) -> list[Message]:
        """Only running text, in a `text` column, may come without a prompt."""
        if self.kind != "completions" or "text" not in self.given_columns or "text" in self.row:
            likely = max(self.row, key=lambda name: len(str(self.row[name])), default="MY_COLUMN")
            raise UserError(
                f"no column is known to be the prompt. The columns are {listing(self.given_columns)}. "
                f"Name it, as in --columns prompt={likely}."
            )
        return [{"role": "user", "content": ""}]

    def with_system(self, prompt: list[Message]) -> list[Message]:
        if self.system.strip() and prompt[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *prompt]
        return prompt


class _Diverging(UserError):
    """Two conversations that part before their last reply."""


def _winner(label: Any, column: str, labels: Mapping[str, int]) -> int | None:
    text = normalise(label).removesuffix(".0")
    if text not in labels and text not in _TIES:
        expected = "A, B or tie" if labels is _WINNERS else " or ".join(labels)
        raise UserError(f"{column!r} is {brief(label)}. Expected {expected}.")
    return labels.get(text)


def _merit(item: Mapping[str, Any]) -> Any:
    if isinstance(item.get("rank"), int | float):
        return -item["rank"]
    return next((item[key] for key in ("score", "overall_score", "reward", "rating") if key in item), None)


def _number(cell: Any, column: str) -> float:
    try:
        if math.isfinite(number := float(cell)):
            return number
    except (TypeError, ValueError):
        pass
    raise UserError(f"{column!r} should give each reply a number, but has {brief(cell)}.")
