"""Several rewards with weights, as one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from classic.runtime.errors import UserError
from classic.runtime.system.signals import interruptible
from rlhf.config import ModelConfig, SamplingConfig
from rlhf.data.example import Example
from rlhf.rewards.base import Brevity, Finished, Return, Reward, TrainerState
from rlhf.rewards.functions import FunctionReward, RewardFunction
from rlhf.rewards.gsm8k import GSM8K
from rlhf.rewards.math_answers import Math
from rlhf.rewards.user_code import load_callable
from rlhf.types import Trajectory

# A model object is callable too.
RewardSource = str | Path | RewardFunction | tuple[str | Path | RewardFunction, float]
RewardSources = RewardSource | Sequence[RewardSource]
BUILT_IN = {reward.name: reward for reward in (GSM8K, Math, Finished, Brevity)}
_EXPECTED = f"{', '.join(BUILT_IN)}, file.py:function, a reward model, or CLASSIFIER:LABEL"


class RewardMix:
    def __init__(self, sources: RewardSources, config: ModelConfig, *, with_return: bool = False) -> None:
        is_one = not isinstance(sources, list | tuple) or (len(sources) == 2 and isinstance(sources[1], int | float))
        self.parts: dict[str, tuple[Reward, float]] = {Return.name: (Return(), 1.0)} if with_return else {}
        for source in [sources] if is_one else sources:  # type: ignore[union-attr]
            reward, weight = _load(source, config)  # type: ignore[arg-type]
            name = f"{reward.name}_{len(self.parts) + 1}" if reward.name in self.parts else reward.name
            self.parts[name] = reward, weight
        if not self.parts:
            raise UserError(f"Give --reward: {_EXPECTED}.")
        self.state = TrainerState()

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse data that some part could never score."""
        for example in examples:
            for reward, _ in self.parts.values():
                reward.check(example)
        for reward, _ in self.parts.values():
            reward.finish_checks()

    @property
    def writes_the_date(self) -> bool:
        return any(reward.writes_the_date for reward, _ in self.parts.values())

    @property
    def description(self) -> str:
        return " + ".join(f"{weight:g} × {reward.kind}" for reward, weight in self.parts.values())

    @property
    def fingerprint(self) -> str:
        return " ".join(reward.fingerprint for reward, _ in self.parts.values())

    @property
    def models(self) -> list[Any]:
        """The parts that are `ModelReward`s. That class is not imported until one is needed."""
        return [reward for reward, _ in self.parts.values() if reward.required]

    def score(self, trajectories: Sequence[Trajectory]) -> list[Trajectory]:
        """Copies of them, with this mix's reward and its parts."""
        if not trajectories:
            return []
        with interruptible("The reward"):
            columns = [reward(trajectories, self.state) for reward, _ in self.parts.values()]
        scored = []
        for trajectory, scores in zip(trajectories, zip(*columns, strict=True), strict=True):
            parts = dict(zip(self.parts, scores, strict=True))
            attempt = trajectory.example, trajectory.turns, trajectory.messages
            scored.append(Trajectory(*attempt, self._total(parts), parts, trajectory.episode))
        return scored

    def _total(self, parts: dict[str, float | None]) -> float | None:
        terms = [self.parts[name][1] * part for name, part in parts.items() if part is not None]
        return sum(terms) if terms and not self.is_unread(parts) else None

    def is_unread(self, parts: dict[str, float | None]) -> bool:
        """Whether the reply was too long for a reward model."""
        return any(part is None and self.parts[name][0].required for name, part in parts.items())

    def give_worst_to_unread(self, trajectories: Sequence[Trajectory]) -> None:
        """In training, score a reply that is too long for a reward model below every reply that the model scored.

        Left without a reward, such a reply would escape that model and every other penalty too.
        """
        floors = {}
        for name, (reward, weight) in self.parts.items():
            terms = (weight * part for each in trajectories if (part := each.reward_parts[name]) is not None)
            floors[name] = min(terms, default=0.0) - abs(weight) if reward.required else 0.0
        for each in trajectories:
            if self.is_unread(parts := each.reward_parts):
                each.reward = sum(
                    floors[name] if part is None else self.parts[name][1] * part for name, part in parts.items()
                )

    def metrics(self, trajectory: Trajectory) -> dict[str, float | None]:
        """For held-out evaluation, of a trajectory that this mix has scored."""
        metrics: dict[str, float | None] = {}
        for name, (reward, _) in self.parts.items():
            metrics |= reward.metrics(trajectory, trajectory.reward_parts[name])
        return metrics | ({"too_long_to_score": self.is_unread(trajectory.reward_parts)} if self.models else {})

    def logged(self) -> dict[str, float]:
        """What the functions last passed to `log_metric`."""
        return {name: value for function in self._functions() for name, value in function.logged.items()}

    def _functions(self) -> list[FunctionReward]:
        return [reward for reward, _ in self.parts.values() if isinstance(reward, FunctionReward)]


def reward_and_judge(
    config: SamplingConfig, inputs: Mapping[str, Any], *, of_episodes: bool = False, with_return: bool = False
) -> tuple[RewardMix, RewardMix | None]:
    """From the objects in `inputs`, or else from the config's names."""
    rewards = RewardMix(inputs.get("reward", config.reward), config, with_return=with_return)
    for reward, _ in rewards.parts.values():
        reward.sees_episodes = of_episodes
    return rewards, RewardMix(inputs.get("judge", config.judge), config) if config.judge or "judge" in inputs else None


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return math.fsum(present) / len(present) if present else None


def _load(given: RewardSource, config: ModelConfig) -> tuple[Reward, float]:
    source, weight = given if isinstance(given, tuple) else _split_weight(given)
    if not math.isfinite(weight):
        raise UserError(f"The weight of the reward {source} should be a finite number.")
    if callable(source) and not hasattr(source, "name_or_path"):
        return FunctionReward(source), weight
    name = "" if callable(source) else str(source)
    if name in BUILT_IN:
        return BUILT_IN[name](), weight
    if ".py:" in name:
        return FunctionReward(load_callable(name, "--reward")), weight
    if name.endswith(".py"):
        raise UserError(f"--reward {name}: name the function too, as in {name}:my_reward.")

    from rlhf.model.loading import CannotLoad
    from rlhf.rewards.model import ModelReward  # only now, so that functions alone do not wait for torch

    model, form = name, ""
    if name.endswith(("@pair", "@text")) and not Path(name).exists():
        model, _, form = name.rpartition("@")
    model, _, label = model.rpartition(":") if ":" in model and not Path(model).exists() else (model, "", "")
    try:
        return ModelReward(model or source, label or None, config, form == "pair" if form else None), weight
    except CannotLoad as error:
        raise UserError(f"The reward {name} should be {_EXPECTED}. {error}") from error


def _split_weight(source: str | Path | RewardFunction) -> tuple[str | Path | RewardFunction, float]:
    if not isinstance(source, str) or Path(source).exists():  # a folder may be named lr=0.1
        return source, 1.0
    name, _, weight = source.rpartition("=")
    try:
        return (name, float(weight)) if name else (source, 1.0)
    except ValueError:
        return source, 1.0
