"""Small networks, kept lean: at this size the time goes to calls, not to arithmetic."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from classic.runtime.matmul import linear, product

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_RELU_SLOPE, _TANH_SLOPE = torch.ops.aten.threshold_backward.default, torch.ops.aten.tanh_backward.default


class MLP(nn.Module):
    """With `output_gain`, weights start orthogonal, as on-policy methods like. Otherwise as in torch.

    Its backward pass is written out, for speed, so `layers` only holds the weights. For another architecture,
    use any `nn.Module` with autograd: the optimiser and the losses do not mind.
    """

    def __init__(
        self, sizes: Sequence[int], activation: Literal["tanh", "relu"], output_gain: float | None = None
    ) -> None:
        super().__init__()
        self.sizes, self.activation = list(sizes), activation
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        # A plain list, since looking a weight up through its modules takes as long as using it.
        self._weights: list[Tensor] = list(self.parameters())
        if output_gain is not None:
            for weight, bias in zip(self._weights[::2], self._weights[1::2], strict=True):
                nn.init.orthogonal_(weight, output_gain if bias is self._weights[-1] else math.sqrt(2))
                nn.init.zeros_(bias)

    def forward(self, inputs: Tensor, *, fixed: bool = False) -> Tensor:
        """[N, in] → [N, out]. With `fixed`, gradients reach the inputs but are not worked out for the weights."""
        if torch.is_grad_enabled():
            return _Backpropagation.apply(inputs, self, *(() if fixed else self._weights))
        return self.activations(inputs)[-1]

    __call__ = forward  # there are no hooks to run

    def activations(self, inputs: Tensor) -> list[Tensor]:
        """Each layer's input, and then the output."""
        weights, values = self._weights, [inputs]
        for at in range(0, len(weights) - 2, 2):
            hidden = product(values[-1], weights[at], weights[at + 1])
            values.append(hidden.relu_() if self.activation == "relu" else _tanh_(hidden))
        return [*values, product(values[-1], weights[-2], weights[-1])]

    def gradients(self, activations: list[Tensor], grad: Tensor, for_inputs: bool, for_weights: bool) -> list[Any]:
        """The gradient for the inputs, and then for each weight and bias, from that for the output."""
        found: list[Any] = []
        for layer in reversed(range(len(activations))):
            inputs = activations[layer]
            if for_weights:
                # The first layer is narrow, and a narrow product is quicker with its long side last.
                found += grad.sum(0), linear(grad.t(), inputs.t()) if layer else inputs.t().mm(grad).t()
            if layer or for_inputs:
                grad = linear(grad, self._weights[2 * layer].detach().t())
            if layer:
                grad = _RELU_SLOPE(grad, inputs, 0) if self.activation == "relu" else _TANH_SLOPE(grad, inputs)
        return [grad if for_inputs else None, *reversed(found)]


class _Backpropagation(torch.autograd.Function):
    """A whole MLP as one node of the graph, which halves the cost of a gradient step.

    Its backward pass can be differentiated in the incoming gradient only. That gives the Gauss-Newton
    part of a Hessian, which for a KL at its minimum is all of it: the Fisher matrix.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, network: MLP, *weights: Tensor) -> Tensor:
        *ctx.activations, output = network.activations(inputs.detach())
        ctx.network, ctx.for_weights = network, bool(weights)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[0], ctx.for_weights
        for_inputs, *for_weights = ctx.network.gradients(ctx.activations, grad, *wanted)
        return for_inputs, None, *for_weights


def _tanh_(values: Tensor) -> Tensor:
    if not values.is_cpu or values.numel() < 2048:
        return values.tanh_()
    array = values.numpy()
    np.tanh(array, out=array)  # ten times torch's speed on AMD processors
    return values


def frozen_copy(network: ModuleT) -> ModuleT:
    return copy.deepcopy(network).requires_grad_(False)


def flatten_weights(*networks: nn.Module) -> Tensor:
    """Move the networks' weights into one vector and return it, so that one operation updates them all."""
    weights = [weight for network in networks for weight in network.parameters()]
    flat = nn.utils.parameters_to_vector(weights).detach()
    nn.utils.vector_to_parameters(flat, weights)
    return flat


def flat_gradient(loss: Tensor, weights: Sequence[Tensor], **options: Any) -> Tensor:
    return torch._utils._flatten_dense_tensors(torch.autograd.grad(loss, weights, **options))
