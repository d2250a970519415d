"""The column names that are understood without being told."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data.cells import brief

Row = dict[str, Any]

# The first name in each tuple wins over the rest. Two of the rest together are ambiguous.
PROMPT = ("prompt", "question", "instruction", "query", "problem")
BEFORE_PROMPT, AFTER_PROMPT = ("body",), ("input", "context")  # They join the prompt, as paragraphs of their own.
CHOICES = ("choices", "options")
CONVERSATION = ("messages", "conversations", "conversation")
COMPLETION = ("completion", "response", "output", "reply")
GOLD = ("solution", "answer", "answers")  # SFT takes the first of these where there is no completion.
THUMBS = ("thumbs", "kto_tag", "label")
TOOLS = ("tools", "functions")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
WINNER = ("winner", "preference", "preferred", "choice", "label")
CANDIDATES = ("responses", "completions", "replies", "answers")
SCORES = ("scores", "rewards", "ratings")
RANKS = ("ranks",)
# Two replies, the column that picks between them, and the labels that it may hold besides the usual ones.
CONTESTS: tuple[tuple[str, str, tuple[str, ...], dict[str, int]], ...] = (
    ("response_a", "response_b", WINNER, {}),
    ("conversation_a", "conversation_b", WINNER, {}),
    ("human_ref_a", "human_ref_b", ("labels",), {"1": 0, "0": 1}),
    ("response_0", "response_1", ("better_response_id",), {"0": 0, "1": 1}),
)
KNOWN = frozenset(("system", "system_prompt", "history", "text", "margin", "weight", "chat_template_kwargs")).union(
    *(PROMPT, BEFORE_PROMPT, AFTER_PROMPT, CHOICES, CONVERSATION, COMPLETION, GOLD, THUMBS, TOOLS, MEDIA),
    *(CANDIDATES, SCORES, RANKS, *PAIRS),
    *((first, second, *labels) for first, second, labels, _ in CONTESTS),
)


def normalise(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


class Columns:
    """Gives the columns that we know their usual names, with the user's `NAME=COLUMN` pairs applied."""

    def __init__(self, pairs: Iterable[str] = ()) -> None:
        self.renames: dict[str, str] = {}
        self.ignored: set[str] = set()
        """The names that `NAME=` has taken the meaning from."""
        for pair in pairs:
            ours, equals, theirs = pair.partition("=")
            if normalise(ours) not in KNOWN or not equals:
                raise UserError(
                    f"--columns {pair}: write it as NAME=YOUR_COLUMN, where NAME is one such as prompt, "
                    "chosen, rejected, completion, answer or system."
                )
            if theirs:
                self.renames[normalise(theirs)] = normalise(ours)
            else:
                self.ignored.add(normalise(ours))
        self.names = lru_cache(maxsize=256)(self._work_out_names)

    def knows(self, name: object) -> bool:
        return normalise(name) in KNOWN or normalise(name) in self.renames

    def _work_out_names(self, given: tuple[str, ...]) -> tuple[str, ...]:
        if absent := self.renames.keys() - set(map(normalise, given)):
            raise UserError(f"--columns names {min(absent)!r}, but the columns are {listing(given)}.")
        names = []
        for name in given:
            plain = normalise(name)
            if plain in self.renames:
                names.append(self.renames[plain])
            elif plain in self.renames.values() or plain in self.ignored:
                names.append(f"original_{plain}")
            else:
                names.append(plain if plain in KNOWN else str(name).strip())
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"two columns are named {repeated[0]!r}. Rename or remove one.")
        return tuple(names)


def one_of(row: Mapping[str, Any], choices: Sequence[str], role: str) -> str | None:
    """The column that has this role, if any has."""
    if row.get(choices[0]) is not None:
        return choices[0]
    present = [name for name in choices if name in row]
    present = [name for name in present if row[name] is not None] or present[:1]
    if len(present) > 1:
        raise UserError(
            f"either of {listing(present)} could be the {role}. Choose, as in --columns {choices[0]}={present[0]}."
        )
    return present[0] if present else None


def listing(names: Iterable[object]) -> str:
    return ", ".join(map(brief, list(names)[:20])) or "none"
