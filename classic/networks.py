"""Small networks, kept lean: at this size the time goes to calls, not to arithmetic."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from classic.runtime.kernels.matmul import addmm_relu, matmul_functions
from classic.runtime.kernels.private import flatten

tanh_slope = torch.ops.aten.tanh_backward.default  # g, y → g (1 − y²)
_RELU_SLOPE = torch.ops.aten.threshold_backward.default


class Layer(NamedTuple):
    """Views into an MLP's vector of weights."""

    weight: Tensor  # [in, out]
    transposed: Tensor
    bias: Tensor


class MLP(nn.Module):
    """With `output_gain`, weights start orthogonal, as on-policy methods like. Otherwise as in torch.

    For speed it is one parameter and one autograd node, with the backward pass written out. The algorithms
    with replay call that pass themselves.
    """

    def __init__(
        self, sizes: Sequence[int], activation: Literal["tanh", "relu"], output_gain: float | None = None
    ) -> None:
        super().__init__()
        self.sizes, self.activation = list(sizes), activation
        linears: list[Any] = [nn.Linear(*pair).requires_grad_(False) for pair in pairwise(sizes)]
        if output_gain is not None:
            for each in linears:
                nn.init.orthogonal_(each.weight, output_gain if each is linears[-1] else math.sqrt(2))
                nn.init.zeros_(each.bias)
        self.vector = nn.Parameter(flatten([part for each in linears for part in (each.weight.T, each.bias)]))
        self.mm, self.addmm = matmul_functions(max(i * o for i, o in pairwise(sizes)))
        self._most_numpy_rows = 2**19 // max(sizes) ** 2
        self._layers: list[Layer] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def layers(self) -> list[Layer]:
        """Made anew whenever the vector has moved."""
        if not self._layers or self._layers[0].weight.data_ptr() != self._parameters["vector"].data_ptr():  # type: ignore[union-attr]
            parts = self.vector.data.split([size for i, o in pairwise(self.sizes) for size in (i * o, o)])
            matrices = [part.view(shape) for part, shape in zip(parts[::2], pairwise(self.sizes), strict=True)]
            self._layers = [Layer(each, each.T, bias) for each, bias in zip(matrices, parts[1::2], strict=True)]
            self._arrays = []
        return self._layers

    def forward(self, inputs: Tensor) -> Tensor:
        """[N, in] → [N, out]."""
        if torch.is_grad_enabled():
            return _Backpropagation.apply(inputs, self.vector, self)
        return self.activations(inputs)[-1]

    __call__ = forward  # there are no hooks to run

    def infer(self, inputs: np.ndarray) -> np.ndarray:
        """`forward` for acting. On a few rows, NumPy takes a third of torch's time."""
        layers = self.layers
        if not layers[0].weight.is_cpu or len(inputs) > self._most_numpy_rows:
            with torch.no_grad():
                return self.forward(torch.as_tensor(inputs, device=layers[0].weight.device)).cpu().numpy()
        self._arrays = self._arrays or [(weight.numpy(), bias.numpy()) for weight, _, bias in layers]
        *hidden, (last_weight, last_bias) = self._arrays
        for weight, bias in hidden:
            inputs = inputs.dot(weight) + bias
            inputs = np.maximum(inputs, 0) if self.activation == "relu" else np.tanh(inputs)
        return inputs.dot(last_weight) + last_bias

    def activations(self, inputs: Tensor) -> list[Tensor]:
        """Each layer's input, and then the output."""
        *hidden, last = self.layers
        values = [inputs]
        for weight, _, bias in hidden:
            operands = bias, values[-1], weight
            values.append(addmm_relu(*operands) if self.activation == "relu" else _tanh_(self.addmm(*operands)))
        return [*values, self.addmm(last.bias, values[-1], last.weight)]

    def weight_gradients(self, activations: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
        """From each layer's input and the output's gradient, the parts that `join` into the vector's gradient."""
        parts: list[Tensor] = []
        for index in reversed(range(len(activations))):
            parts[:0] = self.mm(activations[index].t(), grad), grad.sum(0)
            if index:
                grad = self._one_layer_back(index, activations[index], grad)
        return parts

    def input_gradient(self, activations: Sequence[Tensor], grad: Tensor) -> Tensor:
        for index in reversed(range(1, len(activations))):
            grad = self._one_layer_back(index, activations[index], grad)
        return self.mm(grad, self._layers[0].transposed)

    def _one_layer_back(self, index: int, inputs: Tensor, grad: Tensor) -> Tensor:
        grad = self.mm(grad, self._layers[index].transposed)
        return _RELU_SLOPE(grad, inputs, 0) if self.activation == "relu" else tanh_slope(grad, inputs)


class _Backpropagation(torch.autograd.Function):
    """The backward pass can itself be differentiated, in the incoming gradient only.

    That gives the Gauss-Newton part of a Hessian, which for a KL at its minimum is all of it: the Fisher matrix.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, vector: Tensor, network: MLP) -> Tensor:
        ctx.network = network
        *ctx.activations, output = network.activations(inputs.detach() if inputs.requires_grad else inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_inputs, for_weights, _ = ctx.needs_input_grad
        return (
            ctx.network.input_gradient(ctx.activations, grad) if for_inputs else None,
            flatten(ctx.network.weight_gradients(ctx.activations, grad)) if for_weights else None,
            None,
        )


def _tanh_(values: Tensor) -> Tensor:
    if not values.is_cpu or values.numel() < 2048:
        return values.tanh_()
    array = values.numpy()
    np.tanh(array, out=array)  # ten times torch's speed on AMD processors
    return values


def frozen_copy[ModuleT: nn.Module](network: ModuleT) -> ModuleT:
    return copy.deepcopy(network).requires_grad_(False)


def flatten_weights(*networks: nn.Module) -> Tensor:
    """Move the networks' weights into one vector and return it, so that one operation updates them all."""
    weights = [weight for network in networks for weight in network.parameters()]
    flat = nn.utils.parameters_to_vector(weights).detach()
    nn.utils.vector_to_parameters(flat, weights)
    return flat


def flat_gradient(loss: Tensor, weights: Sequence[Tensor], **options: Any) -> Tensor:
    return flatten(torch.autograd.grad(loss, weights, **options))
