"""The column names that are understood without being told."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from classic.runtime.errors import UserError

# The first name in each tuple wins over the rest. Two of the rest together are ambiguous.
PROMPT = ("prompt", "question", "instruction", "query", "problem")
PROMPT_EXTRAS = ("input", "context")  # they follow the prompt, as paragraphs of their own
CONVERSATION = ("messages", "conversations", "conversation")
COMPLETION = ("completion", "response", "output", "reply")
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
KNOWN = frozenset(
    {"system", "system_prompt", *PROMPT_EXTRAS, "history", "answer", "text", "margin"}.union(
        PROMPT, CONVERSATION, COMPLETION, CANDIDATES, SCORES, RANKS, *PAIRS
    ).union(*((first, second, *labels) for first, second, labels, _ in CONTESTS))
)


def normalise(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


class Columns:
    """Gives the columns that we know their usual names, with the user's `NAME=COLUMN` pairs applied."""

    def __init__(self, pairs: Iterable[str] = ()) -> None:
        self.renames: dict[str, str] = {}
        for pair in pairs:
            ours, _, theirs = pair.partition("=")
            if normalise(ours) not in KNOWN or not theirs:
                raise UserError(
                    f"--columns {pair}: write it as NAME=YOUR_COLUMN, where NAME is one such as prompt, "
                    "chosen, rejected, completion, answer or system."
                )
            self.renames[normalise(theirs)] = normalise(ours)
        self._names = lru_cache(maxsize=256)(self._work_out_names)

    def knows(self, name: object) -> bool:
        return normalise(name) in KNOWN or normalise(name) in self.renames

    def rename(self, row: Mapping[str, object]) -> dict[str, object]:
        return dict(zip(self._names(tuple(row)), row.values(), strict=True))

    def _work_out_names(self, given: tuple[str, ...]) -> list[str]:
        if absent := self.renames.keys() - set(map(normalise, given)):
            raise UserError(f"--columns names {min(absent)!r}, but the columns are {listing(given)}.")
        names = []
        for name in given:
            plain = normalise(name)
            if plain in self.renames:
                names.append(self.renames[plain])
            elif plain in self.renames.values():
                names.append(f"original_{plain}")
            else:
                names.append(plain if plain in KNOWN else str(name).strip())
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"two columns are named {repeated[0]!r}. Rename or remove one.")
        return names


def listing(names: Iterable[object]) -> str:
    return ", ".join(map(brief, list(names)[:20])) or "none"


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
