"""Adam on one flat vector. On a small network, `torch.optim` spends longer on bookkeeping than on the step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from classic.networks import flatten_weights
from classic.runtime.kernels.private import adam_step, flatten, gradients_of_mean
from classic.runtime.system.guards import GradientGuard


class Adam:
    def __init__(self, *networks: nn.Module, max_grad_norm: float | None = None, eps: float = 1e-8) -> None:
        self.weights = tuple(weight for network in networks for weight in network.parameters())
        self.flat = flatten_weights(*networks)
        self.mean, self.square = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self.count = self.flat.new_zeros(())
        self.max_grad_norm, self.eps = max_grad_norm or math.inf, eps
        self.guard = GradientGuard("Start again with a lower --lr, or with --normalise-rewards.")

    def minimise(self, losses: Tensor, lr: float) -> float:
        """Take a step on the mean of the losses, and return the gradient's norm before clipping."""
        return self.step(flatten(gradients_of_mean(losses, self.weights)), lr)

    def step(self, gradient: Tensor, lr: float) -> float:
        """The same, given the gradient as one vector, which this may change."""
        norm = math.sqrt(gradient.dot(gradient))
        if not self.guard.allows(norm):
            return norm
        if norm > self.max_grad_norm:
            gradient *= self.max_grad_norm / (norm + 1e-6)
        adam_step(self.flat, gradient, self.mean, self.square, self.count, lr, self.eps)
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean, "square": self.square, "count": self.count, "skips": self.guard.skips_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("mean", "square", "count"):
            getattr(self, name).copy_(state[name])
        self.guard.skips_in_a_row = state["skips"]
