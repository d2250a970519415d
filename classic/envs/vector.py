"""Several copies of an environment, stepped together, giving true transitions only."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from classic.envs.snapshots import Episode, arrays_of, set_arrays
from classic.envs.task import Task
from classic.runtime.errors import Diverged, UserError

Act = Callable[[np.ndarray], np.ndarray]
"""Features [E, O] → indices [E] or vectors [E, A]."""


class Step(NamedTuple):
    """One step of E environments. `next_observations` is where the action led, never a new episode's start."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    real: np.ndarray
    """False where an environment was resetting or resting, so that its row is no transition."""


class Envs:
    """Uses the environment's native vector form if it has one, unless copies need their own seeds."""

    def __init__(self, task: Task, count: int, *, own_seeds: bool = False) -> None:
        self.task, self.count = task, count
        self._native = None if own_seeds else task.make_native_vector(count)
        self._copies = [] if self._native else [task.make() for _ in range(count)]
        self._everyone = np.ones(count, bool)
        self._episodes: list[Episode] = []
        self.finished_returns: list[float] = []

    def reset(self, seeds: Sequence[int]) -> None:
        """Start new episodes. Copies given equal seeds start alike."""
        if self._native:
            self.observations = self._native_features(self._native.reset(seed=seeds[0])[0])
        else:
            self._episodes = [Episode(seed) for seed in seeds]
            starts = [episode.start(env) for env, episode in zip(self._copies, self._episodes, strict=True)]
            self.observations = np.array([self.task.observations.features(each) for each in starts], np.float32)
        self._check_starts()
        self._live = self._everyone
        self._returns = np.zeros(self.count)

    def step(self, act: Act, *, restart: bool = True) -> Step:
        """Without `restart`, an environment whose episode has ended rests from then on."""
        observations, real = self.observations, self._live
        actions = act(observations)
        if self._native:
            reached, rewards, terminated, truncated, _ = self._native.step(self.task.actions.for_env(actions))
            next_observations = self.observations = self._native_features(reached)
            ended = (terminated | truncated) & real
        else:
            next_observations, rewards, terminated, ended = self._step_copies(actions, restart)
        step = Step(observations, actions, rewards, next_observations, terminated, ended, real)
        if not math.isfinite(np.add.reduce(next_observations, None) + np.add.reduce(rewards)):
            self._refuse(step)

        self._returns += rewards
        if np.count_nonzero(ended):
            self.finished_returns += self._returns[ended].tolist()
            self._returns[ended] = 0
        if not restart:
            self._live = real & ~ended
        elif self._native:  # it spends the step after an episode's end on the reset
            self._live = ~ended
        return step

    def episodes(self, act: Act, seeds: Sequence[int]) -> Iterator[Step]:
        """One whole episode in each environment."""
        self.reset(seeds)
        while self._live.any():
            yield self.step(act, restart=False)

    def state_dict(self) -> dict[str, Any]:
        return {
            "native": arrays_of(self._native) if self._native else None,
            "episodes": [episode.state_dict() for episode in self._episodes],
            "observations": torch.tensor(self.observations),
            "live": self._live.tolist(),
            "returns": self._returns.tolist(),
        }

    def restore(self, state: dict[str, Any] | None) -> bool:
        """Go back to the middle of the saved episodes. Returns whether that is where the environments now are."""
        if not state or (self._native and not state["native"]):
            return False
        self.observations = state["observations"].numpy().copy()
        self._live, self._returns = np.array(state["live"]), np.array(state["returns"])
        if self._native:
            set_arrays(self._native, state["native"])
            return True
        self._episodes = [Episode.of(each) for each in state["episodes"]]
        return len(self._episodes) == self.count and all(
            episode.replays_to(observation, total, env, self.task)
            for episode, observation, total, env in zip(
                self._episodes, self.observations, self._returns, self._copies, strict=True
            )
        )

    def close(self) -> None:
        for env in [self._native] if self._native else self._copies:
            env.close()

    def _native_features(self, observations: np.ndarray) -> np.ndarray:
        return np.array(observations, np.float32).reshape(self.count, -1)

    def _step_copies(self, actions: np.ndarray, restart: bool) -> tuple[np.ndarray, ...]:
        features, real_actions = self.task.observations.features, self.task.actions.for_env(actions)
        reached, rewards = self.observations.copy(), np.zeros(self.count)
        terminated, ended = np.zeros(self.count, bool), np.zeros(self.count, bool)
        starts = {}
        for index, (env, live) in enumerate(zip(self._copies, self._live, strict=True)):
            if live:
                observation, rewards[index : index + 1], is_terminal, truncated, _ = env.step(real_actions[index])
                reached[index] = features(observation)
                self._episodes[index].actions.append(actions[index])
                if is_terminal or truncated:
                    terminated[index], ended[index] = is_terminal, True
                    if restart:
                        self._episodes[index] = Episode.next_in(env)
                        starts[index] = features(env.reset()[0])
        self.observations = reached.copy() if starts else reached
        for index, start in starts.items():
            self.observations[index] = start
        if starts:
            self._check_starts()
        return reached, rewards, terminated, ended

    def _check_starts(self) -> None:
        if not np.isfinite(self.observations).all():
            raise self._not_finite("an observation")

    def _refuse(self, step: Step) -> None:
        if np.isfinite(step.observations).all() and not np.isfinite(step.actions).all():
            raise Diverged("The policy's actions are not finite. Lower --lr.")
        raise self._not_finite("a reward" if np.isfinite(step.next_observations).all() else "an observation")

    def _not_finite(self, what: str) -> UserError:
        return UserError(
            f"The environment {self.task.name} gave {what} that is NaN or infinite. Fix it there, or wrap "
            "it in gymnasium's TransformObservation or TransformReward to replace such values."
        )
