"""An environment's state, as plain values. Pickling the environment would let a checkpoint run code."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from classic.envs.task import Task


@dataclass
class Episode:
    """How an episode began and what was done since, which is enough to get back to the same place."""

    seed: int | None = None
    random_state: Any = None
    actions: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def next_in(cls, env: gymnasium.Env[Any, Any]) -> "Episode":
        """The episode that an unseeded `env.reset()` would now begin."""
        generator = getattr(env.np_random, "bit_generator", None)
        return cls(random_state=generator.state if isinstance(generator, np.random.PCG64) else None)

    def start(self, env: gymnasium.Env[Any, Any]) -> Any:
        if self.random_state:
            env.np_random.bit_generator.state = self.random_state
        return env.reset(seed=self.seed)[0]

    def replays_to(self, features: np.ndarray, total: float, env: gymnasium.Env[Any, Any], task: Task) -> bool:
        """Play it again. An environment with other randomness, or a memory of earlier episodes, ends elsewhere."""
        observation, rewards = self.start(env), np.zeros(1)
        for action in task.actions.for_env(np.array(self.actions)) if self.actions else ():
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards += np.asarray(reward, float)
            if terminated or truncated:
                return False
        return rewards[0] == total and np.array_equal(np.float32(task.observations.features(observation)), features)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "random_state": self.random_state, "actions": torch.tensor(np.array(self.actions))}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Episode":
        return cls(state["seed"], state["random_state"], list(state["actions"].numpy().copy()))


def arrays_of(envs: VectorEnv[Any, Any, Any]) -> dict[str, Any] | None:
    """gymnasium's own vector environments keep all their state in arrays. Of others, nothing is known."""
    if not type(envs).__module__.startswith("gymnasium.envs.classic_control"):
        return None
    arrays = {name: torch.tensor(value) for name, value in vars(envs).items() if isinstance(value, np.ndarray)}
    return {"arrays": arrays, "random_state": envs.np_random.bit_generator.state}


def set_arrays(envs: VectorEnv[Any, Any, Any], state: dict[str, Any]) -> None:
    vars(envs).update({name: array.numpy().copy() for name, array in state["arrays"].items()})
    envs.np_random.bit_generator.state = state["random_state"]
