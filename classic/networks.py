"""Small networks, kept lean: at this size the time goes to calls, not to arithmetic."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from classic.runtime.matmul import linear

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class MLP(nn.Module):
    """With `output_gain`, weights start orthogonal, as on-policy methods like. Otherwise as in torch."""

    def __init__(
        self, sizes: Sequence[int], activation: Literal["tanh", "relu"], output_gain: float | None = None
    ) -> None:
        super().__init__()
        self.sizes, self.activation = list(sizes), activation
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        # Plain tuples, since looking a weight up through its modules takes as long as using it.
        self._weights: list[tuple[Tensor, Tensor]] = [(each.weight, each.bias) for each in self.layers]  # type: ignore[misc]
        self._activate = torch.tanh_ if activation == "tanh" else torch.relu_
        if output_gain is not None:
            for index, (weight, bias) in enumerate(self._weights, 2):
                nn.init.orthogonal_(weight, output_gain if index == len(sizes) else math.sqrt(2))
                nn.init.zeros_(bias)

    def forward(self, inputs: Tensor, *, fixed: bool = False) -> Tensor:
        """[N, in] → [N, out]. With `fixed`, gradients reach the inputs but are not worked out for the weights."""
        *hidden, last = [(weight.detach(), bias.detach()) for weight, bias in self._weights] if fixed else self._weights
        for weight, bias in hidden:
            inputs = self._activate(linear(inputs, weight, bias))
        return linear(inputs, *last)

    __call__ = forward  # there are no hooks to run


def frozen_copy(network: ModuleT) -> ModuleT:
    return copy.deepcopy(network).requires_grad_(False)


def flatten_weights(*networks: nn.Module) -> Tensor:
    """Move the networks' weights into one vector and return it, so that one operation updates them all."""
    weights = [weight for network in networks for weight in network.parameters()]
    flat = nn.utils.parameters_to_vector(weights).detach()
    nn.utils.vector_to_parameters(flat, weights)
    return flat


def flat_gradient(loss: Tensor, weights: Sequence[Tensor], **options: Any) -> Tensor:
    return torch.cat([each.reshape(-1) for each in torch.autograd.grad(loss, weights, **options)])
