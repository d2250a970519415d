"""What a reward is given, and what every reward has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data.example import Example
from rlhf.types import Tokens, Trajectory


class NoTokens(Tokens):
    """Stands for `completion_ids` where there is no tokenizer, so that using them is an error and not a 0."""

    def _refuse(self, *_: object) -> Any:
        raise UserError("completion_ids need a tokenizer. Give --model.")

    __len__ = __iter__ = __getitem__ = __contains__ = __repr__ = _refuse

    def copy(self) -> "NoTokens":
        return self


@dataclass
class TrainerState:
    """The part of TRL's `trainer_state` that reward functions use."""

    global_step: int = 0
    max_steps: int = 1


class Reward(ABC):
    name: str
    required = False
    """Whether a reply that it cannot score has no total, rather than the sum of the other parts."""
    sees_episodes = False
    """Whether what it will score are episodes."""
    writes_the_date = False
    """Whether it has a chat template that does."""

    @property
    def kind(self) -> str:
        """What it is, wherever its files are."""
        return self.name

    @property
    def fingerprint(self) -> str:
        """Of its code or its weights, where those are the user's."""
        return ""

    @abstractmethod
    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        """A finite score for each reply, or None where this reward does not apply to it."""

    def check(self, example: Example) -> None:  # noqa: B027
        """Refuse a row that could never be scored, before any model loads."""

    def finish_checks(self) -> None:  # noqa: B027
        """Called once `check` has seen every row."""

    def metrics(self, reply: Trajectory, score: float | None) -> dict[str, float | None]:
        """Metrics for held-out evaluation, such as accuracy."""
        return {}


class Finished(Reward):
    """1 for a completion that ends by itself, and 0 for one that is cut off."""

    name = "finished"

    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        return [float(reply.finished) for reply in replies]


class Return(Reward):
    """The sum of what the environment paid."""

    name = "return"

    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        return [math.fsum(each.episode.rewards) if each.episode and each.episode.rewards else None for each in replies]


class Brevity(Reward):
    """−1 for every hundred tokens. Weighed lightly beside a task's reward, it favours answers that do not ramble."""

    name = "brevity"

    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        return [-len(reply.tokens) / 100 for reply in replies]
