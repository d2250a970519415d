"""Stochastic actors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn

from classic.distributions import Categorical, Gaussian, normal_like, squashed_gaussian
from classic.envs.task import Task
from classic.networks import MLP, tanh_slope
from classic.runtime.kernels.private import flatten

_LOG_STD_RANGE = (-20.0, 2.0)
_CLAMP_SLOPE = torch.ops.aten.hardtanh_backward.default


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


class Draw(NamedTuple):
    """A squashed actor's actions [N, A] and their log-probs [N], with what led to them."""

    actions: Tensor
    logprobs: Tensor
    activations: list[Tensor]
    log_std: Tensor
    noise: Tensor


class SquashedActor(nn.Module):
    """A Gaussian whose spread depends on the state, squashed into the action bounds."""

    def __init__(self, task: Task, hidden: Sequence[int]) -> None:
        super().__init__()
        self.body = MLP([task.observations.size, *hidden, 2 * task.actions.size], "relu")

    def sample(self, observations: Tensor, generator: Generator) -> Draw:
        *activations, outputs = self.body.activations(observations)
        mean, log_std = outputs.chunk(2, -1)
        log_std, noise = log_std.clamp(*_LOG_STD_RANGE), normal_like(mean, generator)
        return Draw(*squashed_gaussian(mean, log_std, noise), activations, log_std, noise)

    def gradient(self, draw: Draw, slopes: Tensor, bonus: float) -> Tensor:
        """Of the mean of bonus × log π(a) − Q(a), given ∂Q/∂a for the first N of the draws. [N, A] → [weights]."""
        count = len(slopes)
        actions, log_std, noise, *activations = (
            each[:count] for each in (draw.actions, draw.log_std, draw.noise, *draw.activations)
        )
        # With a = tanh(μ + σ ε): ∂a/∂μ = 1 − a², ∂ log π/∂μ = 2a, and log π also has a term −log σ.
        for_mean = tanh_slope(-slopes, actions).add_(actions, alpha=2 * bonus)
        for_log_std = _CLAMP_SLOPE(log_std.exp().mul_(noise).mul_(for_mean).sub_(bonus), log_std, *_LOG_STD_RANGE)
        return flatten(self.body.weight_gradients(activations, torch.cat([for_mean, for_log_std], 1).div_(count)))

    def explore(self, outputs: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Sample actions, given the body's outputs."""
        mean, log_std = outputs.reshape(len(outputs), 2, -1).swapaxes(0, 1)
        return np.tanh(mean + np.exp(log_std.clip(*_LOG_STD_RANGE)) * random.standard_normal(mean.shape, np.float32))
