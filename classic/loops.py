"""The two ways of gathering experience: learn from it at once, or keep it and replay it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from classic.algorithms.base import Algorithm, Metrics
from classic.batch import Batch
from classic.envs.seeds import TRAINING_SEEDS
from classic.envs.vector import Envs, Step
from classic.normalisers import RewardScaler
from classic.replay import Replay
from classic.runtime.logging.stopwatch import Stopwatch
from classic.runtime.logging.terminal import say
from classic.runtime.run.loop import times_passed


class Loop(ABC):
    def __init__(self, algorithm: Algorithm[Any], stopwatch: Stopwatch) -> None:
        self.algorithm, config = algorithm, algorithm.config
        self.config, self.stopwatch = config, stopwatch
        count = config.num_envs * algorithm.group_size
        self.envs = Envs(algorithm.task, count, own_seeds=algorithm.group_size > 1)
        self.scaler = RewardScaler(count, config.gamma).to(algorithm.device) if config.normalise_rewards else None
        self.normaliser = algorithm.policy.normaliser if config.normalise_observations else None
        self.step = 0
        self.metrics: Metrics = {}
        self.envs.reset(self.new_seeds())

    @abstractmethod
    def advance(self) -> None:
        """Gather some experience, learn what is due, and move `step` on."""

    def new_seeds(self) -> list[int]:
        """A start for each group."""
        starts = self.algorithm.random.integers(TRAINING_SEEDS, size=self.config.num_envs)
        return np.repeat(starts, self.algorithm.group_size).tolist()

    def learn(self, batch: Batch) -> None:
        algorithm = self.algorithm
        if normaliser := self.normaliser:
            batch = batch._replace(
                observations=normaliser(batch.observations),
                next_observations=normaliser(batch.next_observations),
            )
        if self.scaler:
            batch = batch._replace(rewards=self.scaler(batch.rewards))
        with self.stopwatch("updates"):
            self.metrics |= algorithm.update(batch)
        algorithm.updates += 1

    def means(self) -> dict[str, float]:
        """The last update's metrics, as numbers."""
        return {name: float(torch.as_tensor(value).detach().mean()) for name, value in self.metrics.items()}

    def observe_rewards(self, rollout: Batch) -> None:
        if self.scaler:
            self.scaler.observe(rollout)

    def observe_states(self, rollout: Batch) -> None:
        if self.normaliser:
            self.normaliser.observe(rollout.observations[rollout.real])

    def state_dict(self) -> dict[str, Any]:
        scaler = self.scaler and self.scaler.state_dict()
        sums = self.scaler and self.scaler.sums.tolist()
        return {
            "step": self.step,
            "scaler": scaler,
            "sums": sums,
            "figures": self.means(),
            "envs": self.envs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics = state["step"], state["figures"]
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
        if self.algorithm.horizon is None:  # every rollout starts its own episodes
            return
        if not self.envs.restore(state["envs"]):
            say(f"The state of {self.algorithm.task.name} cannot be restored, so new episodes start here.")
            self.envs.reset(self.new_seeds())
        elif self.scaler:
            self.scaler.sums[:] = state["sums"]


class OnPolicyLoop(Loop):
    def advance(self) -> None:
        algorithm = self.algorithm
        algorithm.progress = self.step / self.config.steps
        if algorithm.horizon is None:
            steps = list(self.envs.episodes(algorithm.act, self.new_seeds()))
        else:
            steps = [self.envs.step(algorithm.act) for _ in range(algorithm.horizon)]
        rollout = Batch.of(steps, algorithm.device)
        if count := sum(np.count_nonzero(step.real) for step in steps):
            self.observe_rewards(rollout)
            self.learn(rollout)
            self.observe_states(rollout)  # only now, so that the update saw what the policy had seen
            self.step += int(count)


class OffPolicyLoop(Loop):
    def __init__(self, algorithm: Algorithm[Any], stopwatch: Stopwatch) -> None:
        super().__init__(algorithm, stopwatch)
        config = self.config
        capacity = config.replay_size or max(config.train_every, config.num_envs)
        self.replay = Replay(min(capacity, config.steps + config.num_envs), algorithm.task, algorithm.device)

    def advance(self) -> None:
        algorithm, config, previous = self.algorithm, self.config, self.step
        algorithm.progress = previous / config.steps
        step = self.envs.step(algorithm.act if previous >= config.warm_up else self.act_at_random)
        self.remember(step)
        self.step = self.replay.added
        algorithm.after_steps(previous, self.step)
        if self.step > config.warm_up:
            for _ in range(times_passed(config.train_every, previous, self.step) * config.gradient_steps):
                self.learn(self.next_batch())

    def act_at_random(self, features: np.ndarray) -> np.ndarray:
        return self.algorithm.task.actions.uniform(len(features), self.algorithm.random)

    def remember(self, step: Step) -> None:
        """Replay keeps raw values, which `learn` normalises by the statistics of the day."""
        self.replay.add(step)
        if self.config.normalise_observations or self.config.normalise_rewards:
            rollout = Batch.of([step], self.algorithm.device)
            self.observe_rewards(rollout)
            self.observe_states(rollout)

    def next_batch(self) -> Batch:
        if not self.config.replay_size:
            return self.replay.everything()
        return self.replay.sample(self.config.batch_size, self.algorithm.random)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self.replay.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.replay.load_state_dict(state["replay"])
