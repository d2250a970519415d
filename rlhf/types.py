"""The types that pass between the sampler, the rewards and the algorithms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhf.data.example import Example, Message, text_of

Tokens = list[int]


@dataclass
class Continuation:
    """Tokens to be scored after a prompt. Prefixes that continuations have in common are computed once."""

    prompt: Tokens
    """The context, which is not scored."""
    tokens: Tokens
    """The tokens that follow it."""

    @classmethod
    def after(cls, sequence: Tokens) -> "Continuation":
        """Asks for the hidden state at the end of a sequence, which is the one that would predict a further token."""
        return cls(sequence, [0])

    @property
    def inputs(self) -> Tokens:
        """What the model must read. The last token predicts nothing, so it is left out."""
        return self.prompt + self.tokens[:-1]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)


Unit = list[Continuation]
"""Continuations that one term of a loss needs together, such as the two sides of a pair."""


@dataclass
class Completion(Continuation):
    """A continuation that was sampled. Its tokens include the stop token."""

    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-prob of each token."""
    finished: bool = False
    """Whether it ended with a stop token, and was not cut off."""


@dataclass
class Episode:
    """What an episode with tools or an environment leaves behind, beside its turns and messages."""

    seed: tuple[int, ...]
    """With it, the episode can be played again."""
    rewards: list[float] = field(default_factory=list)
    """What the environment paid for each turn."""
    counts: dict[str, int] = field(default_factory=dict)
    """Each tool's calls and errors, and how often each limit was met."""
    success: float | None = None
    """1 or 0, from the environment's last `info` that had `is_success`."""
    last_observation: str = ""
    """The one that no turn answered."""
    unfinished_state: Tokens | None = None
    """If an environment's episode was truncated and not terminated, the prompt that a further turn would have had."""
    member: int = 0
    """Its place in its group."""
    environment: Any = None
    """The object that it was played in, until it has been scored."""


@dataclass
class Trajectory:
    """One attempt at one example: the model's turns as tokens and as messages, and their reward once it is scored."""

    example: Example
    """The row of data, with its `prompt` and its other `columns`."""
    turns: list[Completion]
    """What was sampled. A plain reply is one turn."""
    messages: list[Message]
    """The same as chat messages, with what tools or an environment said in between. The last is the model's."""
    reward: float | None = None
    """The weighted sum of the parts that apply. It is None if none does."""
    reward_parts: dict[str, float | None] = field(default_factory=dict)
    """Each reward's score by its name, before weighting."""
    episode: Episode | None = None
    """None for a plain reply."""

    @property
    def tokens(self) -> Tokens:
        """All that the model wrote."""
        return sum((turn.tokens for turn in self.turns[1:]), self.turns[0].tokens)

    @property
    def finished(self) -> bool:
        """Whether every turn ended by itself."""
        return all(turn.finished for turn in self.turns)

    @property
    def text(self) -> str:
        """The content of the last message."""
        return self.messages[-1]["content"]

    @property
    def answer(self) -> str:
        """The text from the start of any prefill, without its reasoning. Reasoning that is not closed leaves none."""
        text = self.example.answered(self.messages)[-1]["content"].rpartition("</think>")[2]
        return text.partition("<think>")[0]

    def as_row(self) -> dict[str, Any]:
        """As it is logged. Where a reward has several parts, each is there before weighting."""
        parts = self.reward_parts if len(self.reward_parts) > 1 else {}
        row = {
            "prompt": self.example.given_prompt,
            "completion": text_of(self.messages),
            "reward": self.reward,
            **{f"reward/{name}": part for name, part in parts.items()},
            "finished": self.finished,
            "tokens": len(self.tokens),
        }
        if not (episode := self.episode):
            return row
        last = [{"role": "user", "content": episode.last_observation}] if episode.last_observation else []
        row |= {"completion": "\n\n".join(f"[{each['role']}] {text_of([each])}" for each in self.messages + last)}
        success = {"success_rate": episode.success} if episode.rewards else {}
        return row | success | {"turns": len(self.turns), **episode.counts}


Group = list[Trajectory]
"""Attempts at the same example."""


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two sequences have in common."""
    if first[: len(second)] == second[: len(first)]:  # As a turn follows the last, and much faster than the search.
        return min(len(first), len(second))
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
