"""What the loops need from an algorithm, and the few things that all algorithms have."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from classic.batch import Batch
from classic.config import Config
from classic.envs.task import Task
from classic.networks import MLP
from classic.policy import Policy, Rule
from classic.runtime.overrides import Overrides

Metrics = dict[str, Any]
"""Numbers or tensors. A tensor is averaged and read only when it is logged."""


class Algorithm[ConfigT: Config](ABC):
    serves: ClassVar[Literal["any", "discrete", "continuous"]] = "any"
    improves_policy: ClassVar[bool] = True
    overridable: ClassVar[tuple[str, ...]] = ()
    """Which of the `overrides` it calls."""
    overrides = Overrides()
    horizon: int | None = 1
    """For the on-policy loop: steps between updates, or None for one whole episode in each environment."""
    group_size = 1
    """Whole episodes that share a start."""
    actor: Any
    policy: Policy

    def __init__(self, config: ConfigT, task: Task) -> None:
        self.config, self.task = config, task
        self.device = torch.device(config.device)
        self.generator = torch.Generator(self.device).manual_seed(config.seed)
        self.random = np.random.default_rng(config.seed)
        self.progress = 0.0
        self.updates = 0
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Make the networks and optimisers, and call `set_policy`."""

    def act(self, features: np.ndarray) -> np.ndarray:
        """The actions to take in training: unless overridden, a sample from `actor`. [E, O] → [E] or [E, A]."""
        return self.actor.explore(self.policy.outputs(features), self.random)

    @abstractmethod
    def update(self, batch: Batch) -> Metrics:
        """Learn from a rollout, or from a batch out of replay."""

    def after_steps(self, previous: int, step: int) -> None:  # noqa: B027
        """For the off-policy loop: the count of transitions has gone from `previous` to `step`."""

    def set_policy(self, body: MLP, rule: Rule | None = None) -> None:
        rule = rule or ("mean" if self.task.actions.continuous else "argmax")
        self.policy = Policy(self.task, body, rule, normalise=self.config.normalise_observations)

    def annealed(self, lr: float) -> float:
        return lr * max(1 - self.progress, 0.0) if self.config.anneal_lr else lr

    @property
    def lr(self) -> float:
        return self.annealed(self.config.lr)

    def export(self, folder: Path) -> None:
        self.policy.save(folder)

    def state_dict(self) -> dict[str, Any]:
        """Every attribute that has a state of its own, so that no algorithm can forget one."""
        parts = {name: part.state_dict() for name, part in vars(self).items() if hasattr(part, "state_dict")}
        randomness = {"generator": self.generator.get_state(), "random": self.random.bit_generator.state}
        return {"parts": parts, "updates": self.updates, **randomness}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in state["parts"].items():
            getattr(self, name).load_state_dict(part)
        self.updates = state["updates"]
        self.generator.set_state(state["generator"])
        self.random.bit_generator.state = state["random"]
