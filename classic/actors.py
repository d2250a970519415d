"""Stochastic actors, and the action-value critics of the off-policy ones."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from classic.core.value import value_loss
from classic.distributions import Categorical, Gaussian, normal_like, squashed_gaussian
from classic.envs.task import Task
from classic.networks import MLP, flatten_weights, frozen_copy
from classic.optimiser import Adam

_LOG_STD_RANGE = (-20.0, 2.0)


class Actor(nn.Module):
    """A softmax over discrete actions, or a Gaussian with one learned spread for all states."""

    def __init__(self, task: Task, hidden: Sequence[int]) -> None:
        super().__init__()
        self.body = MLP([task.observations.size, *hidden, task.actions.size], "tanh", output_gain=0.01)
        self.continuous = task.actions.continuous
        if self.continuous:
            self.log_std = nn.Parameter(torch.full([task.actions.size], -0.5))

    def forward(self, observations: Tensor) -> Any:
        output = self.body(observations)
        return Gaussian(output, self.log_std) if self.continuous else Categorical(output)

    __call__ = forward

    def explore(self, outputs: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Sample actions, given the body's outputs."""
        if not self.continuous:
            return (outputs + random.gumbel(size=outputs.shape)).argmax(1)  # a draw from the softmax
        return outputs + np.exp(self.log_std.numpy(force=True)) * random.standard_normal(outputs.shape, np.float32)


class SquashedActor(nn.Module):
    """A Gaussian whose spread depends on the state, squashed into the action bounds."""

    def __init__(self, task: Task, hidden: Sequence[int]) -> None:
        super().__init__()
        self.body = MLP([task.observations.size, *hidden, 2 * task.actions.size], "relu")

    def sample(self, observations: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Actions [N, A] and their log-probs [N]."""
        mean, log_std = self.body(observations).chunk(2, -1)
        return squashed_gaussian(mean, functional.hardtanh(log_std, *_LOG_STD_RANGE), normal_like(mean, generator))

    def explore(self, outputs: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Sample actions, given the body's outputs."""
        mean, log_std = np.hsplit(outputs, 2)
        return np.tanh(mean + np.exp(log_std.clip(*_LOG_STD_RANGE)) * random.standard_normal(mean.shape, np.float32))


class Critics(nn.Module):
    """One or two Q(x, a) networks, each with a slow copy for targets. Twins answer with their minimum."""

    def __init__(
        self, count: int, task: Task, hidden: Sequence[int], device: torch.device, max_grad_norm: float | None
    ) -> None:
        super().__init__()
        sizes = [task.observations.size + task.actions.size, *hidden, 1]
        self.trained = nn.ModuleList(MLP(sizes, "relu") for _ in range(count)).to(device)
        self.targets = frozen_copy(self.trained)
        self.optimiser = Adam(self.trained, max_grad_norm=max_grad_norm)
        self._flat_targets = flatten_weights(self.targets)

    def value(self, observations: Tensor, actions: Tensor, *, first_only: bool = False) -> Tensor:
        """For the actor's loss: differentiable in the actions alone. → [N]."""
        inputs = torch.cat([observations, actions], 1)
        critics = list(self.trained)[: 1 if first_only else None]
        return reduce(torch.minimum, (critic(inputs, fixed=True) for critic in critics)).squeeze(1)

    def target_value(self, observations: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([observations, actions], 1)
        return reduce(torch.minimum, (critic(inputs) for critic in self.targets)).squeeze(1)

    def fit(self, observations: Tensor, actions: Tensor, targets: Tensor, lr: float) -> dict[str, Any]:
        inputs = torch.cat([observations, actions], 1)
        values = torch.cat([critic(inputs) for critic in self.trained], 1)
        loss = value_loss(values, targets[:, None].expand_as(values)).sum() / len(values)
        return {"loss": loss, "grad_norm": self.optimiser.minimise(loss, lr)}

    def move_targets(self, tau: float) -> None:
        """Polyak averaging."""
        self._flat_targets.lerp_(self.optimiser.flat, tau)

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimiser.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state)
