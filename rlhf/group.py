"""The unit of data: a group is a prompt and its continuations, kept side by side in a list."""

from collections.abc import Sequence
from dataclasses import dataclass

Tokens = list[int]


@dataclass(frozen=True)
class Continuation:
    """One member of a group. Continuations that share a prompt are computed with it once."""

    prompt: Tokens
    tokens: Tokens
    scored: Sequence[int] | None = None
    """The places in `tokens` that are scored, in order. Default: all of them."""

    @property
    def scored_places(self) -> Sequence[int]:
        return range(len(self.tokens)) if self.scored is None else self.scored


def shared_length(first: Tokens, second: Tokens) -> int:
    """How many tokens two sequences begin with in common."""
    if first is second:
        return len(first)
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
