"""The unit of data: a group is a prompt and its continuations, kept side by side in a list."""

from collections.abc import Sequence
from dataclasses import dataclass

Tokens = list[int]


@dataclass(frozen=True)
class Continuation:
    """Tokens to be scored, after a prompt. What continuations have in common is computed once."""

    prompt: Tokens
    tokens: Tokens

    @classmethod
    def after(cls, sequence: Tokens) -> "Continuation":
        """Asks for the state at the end of a sequence: the one that would predict a further token."""
        return cls(sequence, [0])

    @property
    def inputs(self) -> Tokens:
        """What the model must read. The last token predicts nothing, so it is left out."""
        return self.prompt + self.tokens[:-1]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)


Unit = list[Continuation]
"""Continuations that one term of a loss needs together, such as the two sides of a pair."""


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens two sequences begin with in common."""
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
