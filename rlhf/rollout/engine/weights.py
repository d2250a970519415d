"""The sampler's copy of the linear weights: LoRA merged in, layers that read one input joined, and all laid out once.

The weights being trained are never merged into, so no rounding builds up over the steps.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from classic.runtime.kernels.matmul import frozen_linear
from rlhf.model.kernels.layers import linear_layers, merged_weight, weight_and_bias
from rlhf.model.network import Network


class SamplingWeights:
    def __init__(self, network: Network) -> None:
        joined = [[network.model.get_submodule(name) for name in names] for names in network.sibling_layers]
        taken = {layer for layers in joined for layer in layers}
        alone = [[layer] for layer in linear_layers(network.model) if layer not in taken]
        self._matmuls = [_Matmul(layers, network.dtype) for layers in joined + alone]

    def refresh(self) -> None:
        """Catch up with training. On a GPU the copy stays where it is, so recorded graphs read the new values."""
        for matmul in self._matmuls:
            matmul.refresh()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        usual = {layer: layer.forward for matmul in self._matmuls for layer in matmul.layers}
        try:
            for matmul in self._matmuls:
                for index, layer in enumerate(matmul.layers):
                    layer.forward = matmul if len(matmul.layers) == 1 else partial(matmul.part, index)
            yield
        finally:
            for layer, forward in usual.items():
                layer.forward = forward


class _Matmul:
    """One matmul that gives the outputs of several layers, such as the query, key and value projections."""

    def __init__(self, layers: list[nn.Module], dtype: torch.dtype) -> None:
        self.layers, self._dtype = layers, dtype
        self._widths = [len(weight_and_bias(layer)[0]) for layer in layers]
        self._operands: tuple[Tensor, Tensor | None] | None = None
        self._inputs: Tensor | None = None
        self._outputs: list[Tensor] = []
        self._linear: Callable[[Tensor], Tensor]
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        weights = [merged_weight(layer, self._dtype) for layer in self.layers]
        weight, bias = torch.cat(weights) if len(weights) > 1 else weights[0], self._bias(weights[0])
        if self._operands is None:
            self._linear, is_laid_out = frozen_linear(weight, bias)
            self._operands = None if is_laid_out else (weight, bias)
            return
        for kept, new in zip(self._operands, (weight, bias), strict=True):
            if kept is not None and new is not None and kept.data_ptr() != new.data_ptr():
                kept.copy_(new)

    def _bias(self, like: Tensor) -> Tensor | None:
        biases = [weight_and_bias(layer)[1] for layer in self.layers]
        if all(bias is None for bias in biases):
            return None
        pairs = zip(biases, self._widths, strict=True)
        return torch.cat([like.new_zeros(width) if bias is None else bias.to(like.dtype) for bias, width in pairs])

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs.to(self._dtype))

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs:
            self._inputs, self._outputs = inputs, list(self(inputs).split_with_sizes(self._widths, -1))
        output = self._outputs[index]
        if index == len(self.layers) - 1:  # Otherwise every block would hold on to its activations.
            self._inputs, self._outputs = None, []
        return output
