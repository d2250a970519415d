"""Steps that several algorithms take in the same way."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from classic.batch import Batch
from classic.config import Config, RolloutConfig
from classic.core.advantages import gae
from classic.envs.task import Task
from classic.networks import MLP


def state_critic(task: Task, config: Config) -> MLP:
    return MLP([task.observations.size, *config.hidden, 1], "tanh", output_gain=1.0).to(config.device)


@torch.no_grad()
def with_advantages(rollout: Batch, critic: MLP, config: RolloutConfig) -> list[Tensor]:
    """The real transitions' observations, actions, advantages and value targets. → four [N, ...]."""
    both = torch.cat([rollout.observations, rollout.next_observations]).flatten(0, 1)
    values, next_values = critic(both).view(2, *rollout.rewards.shape).unbind()
    advantages = gae(
        rollout.rewards,
        values,
        next_values,
        rollout.terminated,
        rollout.ended,
        config.gamma,
        config.gae_lambda,
    )
    return rollout.transitions(rollout.observations, rollout.actions, advantages, advantages + values)


def minibatches(tensors: list[Tensor], size: int, random: np.random.Generator) -> Iterator[tuple[Tensor, ...]]:
    """One shuffled pass in even parts of at most `size` rows, so that no last few get a step to themselves."""
    count = -(-len(tensors[0]) // size)
    if count == 1:
        return iter([tuple(tensors)])
    order = torch.as_tensor(random.permutation(len(tensors[0])), device=tensors[0].device)
    return zip(*(each.index_select(0, order).tensor_split(count) for each in tensors), strict=True)


def epsilon_greedy(values: np.ndarray, epsilon: float, random: np.random.Generator) -> np.ndarray:
    """The best action, or with chance ε any action. [E, A] → [E]."""
    actions = values.argmax(1)
    for row, draw in enumerate(random.random(len(actions)).tolist()):
        if draw < epsilon:
            actions[row] = int(draw / epsilon * values.shape[1])  # below ε, a draw is uniform again
    return actions


class NextActions:
    """Holds SARSA to its word: the action that a target used is the one taken next."""

    def __init__(self) -> None:
        self.promised: tuple[np.ndarray, np.ndarray] | None = None

    def promise(self, rollout: Batch, actions: np.ndarray) -> Tensor:
        """Keep the next actions for the real transitions of a one-step rollout, and return them as a tensor."""
        ended, real = rollout.ended.numpy(force=True)[0], rollout.real.numpy(force=True)[0]
        self.promised = real & ~ended, actions[~ended[real]]
        return torch.as_tensor(actions, device=rollout.real.device)

    def keep(self, fresh: np.ndarray) -> np.ndarray:
        """The promised actions, and `fresh` ones where a new episode has begun."""
        if self.promised is not None:
            rows, actions = self.promised
            fresh[rows] = actions
        return fresh

    def state_dict(self) -> dict[str, Any]:
        return {"promised": self.promised and [torch.tensor(each) for each in self.promised]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.promised = state["promised"] and tuple(each.numpy().copy() for each in state["promised"])


def loss_extras(distribution: Any, current: Tensor, old: Tensor) -> dict[str, Any]:
    """What a user's `policy_loss` may ask for."""
    return {"logprobs": lambda: current, "old_logprobs": lambda: old, "entropy": distribution.entropy}
