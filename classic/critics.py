"""The action-value critics of the off-policy actor-critics.

These algorithms apply the chain rule themselves. It is a few lines, and autograd would add a fifth to an update.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from classic.core.value import value_loss, value_slope
from classic.envs.task import Task
from classic.networks import MLP, flatten_weights, frozen_copy
from classic.optimiser import Adam
from classic.runtime.kernels.private import flatten


class Critics(nn.Module):
    """One or two Q(x, a) networks, each with a slow copy for targets. Twins answer with their minimum."""

    def __init__(
        self, count: int, task: Task, hidden: Sequence[int], device: torch.device, max_grad_norm: float | None
    ) -> None:
        super().__init__()
        sizes = [task.observations.size + task.actions.size, *hidden, 1]
        self._networks = [MLP(sizes, "relu") for _ in range(count)]
        self.trained = nn.ModuleList(self._networks).to(device)
        self.targets = frozen_copy(self.trained)
        self.optimiser = Adam(self.trained, max_grad_norm=max_grad_norm)
        self._flat_targets = flatten_weights(self.targets)

    def values_and_slopes(
        self, observations: Tensor, actions: Tensor, *, first_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Q and ∂Q/∂a. → [N], [N, A]."""
        inputs = torch.cat([observations, actions], 1)
        values, slopes = _value_and_slope(self._networks[0], inputs)
        for twin in () if first_only else self._networks[1:]:
            twin_values, twin_slopes = _value_and_slope(twin, inputs)
            values, slopes = values.minimum(twin_values), twin_slopes.where(twin_values < values, slopes)
        return values.squeeze(1), slopes[:, observations.shape[1] :]

    def target_value(self, observations: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([observations, actions], 1)
        return reduce(torch.minimum, (critic(inputs) for critic in self.targets)).squeeze(1)

    def fit(self, observations: Tensor, actions: Tensor, targets: Tensor, lr: float) -> dict[str, Any]:
        """One step on the critics' summed mean `value_loss`."""
        inputs, targets = torch.cat([observations, actions], 1), targets.unsqueeze(1)
        losses, gradients = [], []
        for critic in self._networks:
            *activations, values = critic.activations(inputs)
            losses.append(value_loss(values, targets))
            gradients += critic.weight_gradients(activations, value_slope(values, targets).div_(len(values)))
        return {"loss": reduce(torch.add, losses), "grad_norm": self.optimiser.step(flatten(gradients), lr)}

    def move_targets(self, tau: float) -> None:
        """Polyak averaging."""
        self._flat_targets.lerp_(self.optimiser.flat, tau)

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimiser.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state)


def _value_and_slope(critic: MLP, inputs: Tensor) -> tuple[Tensor, Tensor]:
    *activations, value = critic.activations(inputs)
    return value, critic.input_gradient(activations, torch.ones_like(value))
