"""Reward functions in TRL's convention, with every way that one can go wrong turned into a clear error."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import name_of
from rlhf.data.cells import brief
from rlhf.data.columns import listing, normalise
from rlhf.data.example import Example
from rlhf.rewards.base import Reward, TrainerState
from rlhf.rewards.user_code import as_future, describe_error, fingerprint_of
from rlhf.types import Trajectory

RewardFunction = Callable[..., Any]
_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class FunctionReward(Reward):
    """Calls `function(prompts=..., completions=..., completion_ids=..., **one list a column)`."""

    def __init__(self, function: RewardFunction) -> None:
        self.function, self.name = function, name_of(function)
        self.logged: dict[str, float] = {}
        parameters = inspect.signature(function).parameters.values()
        by_name = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.accepted = None if takes_any else {each.name for each in by_name}
        self.needed = {each.name for each in by_name if each.default is each.empty}.difference(_SUPPLIED)
        self.columns: dict[str, None] = {}  # every column seen, since rows may differ in which they have

    @property
    def kind(self) -> str:
        return "a function"

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.function)

    def check(self, example: Example) -> None:
        self.columns.update(dict.fromkeys(example.columns))

    def finish_checks(self) -> None:
        needed = self.needed - {"environments"} if self.sees_episodes else self.needed
        if absent := {name for name in needed if not {name, normalise(name)} & self.columns.keys()}:
            raise UserError(
                f"The reward function {self.name} takes {listing(sorted(absent))}, but it can be given only "
                f"prompts, completions, completion_ids and the data's other columns: {listing(self.columns)}."
            )

    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        try:
            scores = self._call(replies, state)
        except (Exception, SystemExit) as error:
            culprit = self._culprit(replies, state)
            where = culprit.example.place if culprit else f"the batch from {replies[0].example.place}"
            raise UserError(f"The reward function {self.name} failed on {where}: {describe_error(error)}") from error

        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(replies):
            got = f"a list of {len(scores)}" if isinstance(scores, list | tuple) else brief(scores)
            raise UserError(
                f"The reward function {self.name} returned {got} for the {len(replies)} completions from "
                f"{replies[0].example.place} on. It should return a list with a number or None for each."
            )
        return [self._checked(score, reply) for score, reply in zip(scores, replies, strict=True)]

    def _call(self, replies: Sequence[Trajectory], state: TrainerState) -> Any:
        examples = [reply.example for reply in replies]
        columns = {name: [example.columns.get(name) for example in examples] for name in self.columns}
        if any(reply.episode for reply in replies):
            columns["environments"] = [reply.episode and reply.episode.environment for reply in replies]
        columns |= {name: columns[normalise(name)] for name in self.needed - columns.keys()}
        completions = [
            copy.deepcopy(reply.messages) if reply.example.conversational else reply.text for reply in replies
        ]
        arguments: dict[str, Any] = columns | {
            "prompts": [copy.deepcopy(example.given_prompt) for example in examples],
            "completions": completions,
            "completion_ids": [reply.tokens.copy() for reply in replies],
            "trainer_state": state,
            "log_metric": lambda name, value: self.logged.update({name: float(value)}),
            "log_extra": lambda column, values: None,  # it fills TRL's table of completions, which we lack
        }
        if self.accepted is not None:
            arguments = {name: value for name, value in arguments.items() if name in self.accepted}
        return as_future(self.function(**arguments)).result()

    def _culprit(self, replies: Sequence[Trajectory], state: TrainerState) -> Trajectory | None:
        """A reply on which it fails alone. Found by halving, since a call may be slow or cost money."""
        is_confirmed = True
        while len(replies) > 1:
            first, second = replies[: len(replies) // 2], replies[len(replies) // 2 :]
            replies = first if (is_confirmed := self._fails(first, state)) else second
        return replies[0] if is_confirmed or self._fails(replies, state) else None

    def _fails(self, replies: Sequence[Trajectory], state: TrainerState) -> bool:
        try:
            self._call(replies, state)
        except (Exception, SystemExit):
            return True
        return False

    def _checked(self, score: Any, reply: Trajectory) -> float | None:
        if score is None:
            return None
        if hasattr(score, "__float__") and getattr(score, "ndim", 0) == 0 and math.isfinite(score):
            return float(score)
        raise UserError(
            f"The reward function {self.name} returned {brief(score)} for {reply.example.place}. "
            "A reward should be a finite number, or None to leave the completion out."
        )
