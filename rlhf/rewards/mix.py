"""Several rewards with weights, as one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from classic.runtime.errors import UserError
from rlhf.data.example import Example
from rlhf.rewards.base import Finished, Reply, Reward, TrainerState
from rlhf.rewards.functions import FunctionReward, RewardFunction, load_function
from rlhf.rewards.gsm8k import GSM8K

RewardSource = str | RewardFunction | tuple[str | RewardFunction, float]
BUILT_IN = {reward.name: reward for reward in (GSM8K, Finished)}


@dataclass(frozen=True)
class Score:
    total: float | None
    """The weighted sum of the parts that apply, or None if none does."""
    parts: dict[str, float | None]


class RewardMix:
    def __init__(self, sources: RewardSource | Sequence[RewardSource]) -> None:
        is_one = not isinstance(sources, list | tuple) or (len(sources) == 2 and isinstance(sources[1], int | float))
        self.parts: dict[str, tuple[Reward, float]] = {}
        for source in [sources] if is_one else sources:  # type: ignore[union-attr]
            reward, weight = _load(source)  # type: ignore[arg-type]
            name = f"{reward.name}_{len(self.parts) + 1}" if reward.name in self.parts else reward.name
            self.parts[name] = reward, weight
        if not self.parts:
            raise UserError(f"Give --reward: {', '.join(BUILT_IN)} or file.py:function.")
        self.state = TrainerState()

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse data that some part could never score."""
        for example in examples:
            for reward, _ in self.parts.values():
                reward.check(example)
        for function in self._functions():
            function.check_columns()

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        if not replies:
            return []
        columns = [reward(replies, self.state) for reward, _ in self.parts.values()]
        weights = [weight for _, weight in self.parts.values()]
        scores = []
        for parts in zip(*columns, strict=True):
            terms = [weight * part for weight, part in zip(weights, parts, strict=True) if part is not None]
            scores.append(Score(sum(terms) if terms else None, dict(zip(self.parts, parts, strict=True))))
        return scores

    def measures(self, reply: Reply) -> dict[str, float]:
        return {name: value for reward, _ in self.parts.values() for name, value in reward.measures(reply).items()}

    def logged(self) -> dict[str, float]:
        """What the functions last passed to `log_metric`."""
        return {name: value for function in self._functions() for name, value in function.logged.items()}

    def _functions(self) -> list[FunctionReward]:
        return [reward for reward, _ in self.parts.values() if isinstance(reward, FunctionReward)]


def mean_scores(scores: Sequence[Score]) -> dict[str, float | None]:
    """`reward`, and with several parts, each one's own mean before weighting."""
    figures = {"reward": mean(score.total for score in scores)}
    if len(scores[0].parts) > 1:
        figures |= {f"reward/{name}": mean(score.parts[name] for score in scores) for name in scores[0].parts}
    return figures


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return math.fsum(present) / len(present) if present else None


def _load(source: RewardSource) -> tuple[Reward, float]:
    source, weight = source if isinstance(source, tuple) else _split_weight(source)
    if not math.isfinite(weight):
        raise UserError(f"The weight of the reward {source} should be a finite number.")
    if not isinstance(source, str):
        return FunctionReward(source), weight
    if source in BUILT_IN:
        return BUILT_IN[source](), weight
    if ".py:" in source:
        return FunctionReward(load_function(source)), weight
    raise UserError(f"--reward {source} is unknown. Expected {', '.join(BUILT_IN)} or file.py:function.")


def _split_weight(source: str | RewardFunction) -> tuple[str | RewardFunction, float]:
    if not isinstance(source, str):
        return source, 1.0
    name, _, weight = source.rpartition("=")
    try:
        return (name, float(weight)) if name else (source, 1.0)
    except ValueError:
        return source, 1.0
