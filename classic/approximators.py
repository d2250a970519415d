"""Value functions that learn a transition at a time: a table, linear features, or a network."""

from typing import Any

import torch
from torch import Tensor, nn

from classic.config import OneStepConfig
from classic.core.value import value_loss
from classic.envs.spaces import Observations
from classic.envs.task import Task
from classic.networks import MLP
from classic.optimiser import Adam
from classic.runtime.errors import UserError


class Linear(nn.Module):
    """wₐ · features. Its semi-gradient step has a closed form, so it needs no autograd."""

    def __init__(self, features: int, outputs: int, lr: float) -> None:
        super().__init__()
        self.lr = lr
        # A one-layer network with its bias left at 0, so that it is saved and reloaded like any other.
        self.body = MLP([features, outputs], "relu", output_gain=0.0).requires_grad_(False)

    @property
    def weight(self) -> Tensor:
        """[features, outputs]."""
        return self.body.layers[0].weight

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight

    def fit(self, features: Tensor, outputs: Tensor, targets: Tensor, lr: float) -> dict[str, Any]:
        """A step down ½ (value − target)² for each of the N rows, at the given output of each."""
        values = self.forward(features).gather(1, outputs[:, None]).squeeze(1)
        errors = targets - values
        if lr * len(errors) > 1:  # rows that pull on the same weights could overshoot together
            overlaps = (_directions(features) @ features.T).abs() * (outputs[:, None] == outputs)
            errors /= (lr * overlaps.sum(1)).clamp(min=1)
        self.move(features, outputs, errors, lr)
        return {"loss": value_loss(values, targets)}

    def move(self, features: Tensor, outputs: Tensor, errors: Tensor, size: float) -> None:
        self.weight.index_add_(1, outputs, errors * _directions(features).T, alpha=size)


def _directions(features: Tensor) -> Tensor:
    """The gradients, shortened for long feature vectors, with which a plain step would overshoot and diverge."""
    return features / features.square().sum(1, keepdim=True).clamp(min=1)


class Table(Linear):
    """A number for each state and output. The features are one-hot, and only say which state it is."""

    def forward(self, features: Tensor) -> Tensor:
        return self.weight[features.argmax(1)]

    def move(self, features: Tensor, outputs: Tensor, errors: Tensor, size: float) -> None:
        self.weight.index_put_((features.argmax(1), outputs), errors * size, accumulate=True)


class Network(nn.Module):
    def __init__(self, body: MLP, lr: float | None, max_grad_norm: float | None) -> None:
        super().__init__()
        self.body, self.lr = body, 1e-3 if lr is None else lr
        self.optimiser = Adam(body, max_grad_norm=max_grad_norm)

    def forward(self, features: Tensor) -> Tensor:
        with torch.no_grad():
            return self.body(features)

    def fit(self, features: Tensor, outputs: Tensor, targets: Tensor, lr: float) -> dict[str, Any]:
        loss = value_loss(self.body(features).gather(1, outputs[:, None]).squeeze(1), targets).mean()
        return {"loss": loss, "grad_norm": self.optimiser.minimise(loss, lr)}

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimiser.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state)


Approximator = Linear | Network


def approximator(config: OneStepConfig, task: Task, outputs: int, device: torch.device) -> Approximator:
    kind = config.approximator
    if kind == "auto":
        kind = "table" if task.observations.fits_a_table else "network"
    if kind == "network":
        body = MLP([task.observations.size, *config.hidden, outputs], "relu")
        return Network(body.to(device), config.lr, config.max_grad_norm)
    if kind == "table":
        if config.normalise_observations:
            raise UserError("A table has no use for --normalise-observations. Leave it out.")
        task.observations = Observations(task.observations.space, one_state_a_feature=True)
    lr = config.linear_lr if config.lr is None else config.lr
    return (Table if kind == "table" else Linear)(task.observations.size, outputs, lr).to(device)
