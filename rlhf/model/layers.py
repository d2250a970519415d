"""Faster or leaner `forward`s for a stock model's layers. Weights, names and classes stay as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from classic.runtime.matmul import frozen_linear, linear

ADAPTER = "default"


def linear_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost layers that are plain matrix products. A subclass may do more, and is left alone."""
    for child in model.children():
        if type(child) in (nn.Linear, Conv1D, LoraLinear):
            yield child
        else:
            yield from linear_layers(child)


def weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The [out, in] weight, whichever way round the layer stores it, without any adapter."""
    base = layer.base_layer if isinstance(layer, LoraLinear) else layer
    return (base.weight.T if isinstance(base, Conv1D) else base.weight), base.bias  # type: ignore[return-value]


def use_fast_products(model: nn.Module) -> None:
    for layer in linear_layers(model):
        layer.forward = partial(_forward, layer)


def _forward(layer: nn.Module, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    weight, bias = weight_and_bias(layer)
    if weight.dtype != rows.dtype and not torch.is_autocast_enabled(rows.device.type):  # see `narrow_weights`
        weight = weight.to(rows.dtype)
    output = linear(rows, weight, bias)
    if isinstance(layer, LoraLinear):
        # In place: PEFT's own forward makes three more passes over the output, to scale, add and cast.
        down, up = _adapter(layer)
        output.addmm_(linear(rows, down), up.T.to(output.dtype))
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _adapter(layer: LoraLinear) -> tuple[Tensor, Tensor]:
    return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight * layer.scaling[ADAPTER]


def narrow_weights(trunk: nn.Module, dtype: torch.dtype) -> None:
    """For a model that is only read: store in bf16 the weights whose products in `dtype` that cannot change."""
    for layer in linear_layers(trunk):
        weight: Tensor = layer.weight  # type: ignore[assignment]
        narrow = weight.data.bfloat16()
        if dtype == torch.bfloat16 or torch.equal(narrow.float(), weight):  # most checkpoints were saved in it
            weight.data = narrow


@contextmanager
def frozen(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Run on inference copies of the weights: merged, cast and laid out once, then freed.

    The weights being trained are never merged into, so no rounding builds up over the steps.
    """
    layers = list(linear_layers(model))
    try:
        with torch.no_grad():
            for layer in layers:
                layer.forward = _frozen_forward(layer, dtype)
        yield
    finally:
        use_fast_products(model)


def _frozen_forward(layer: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    weight, bias = weight_and_bias(layer)
    bias = None if bias is None else bias.to(dtype)
    if not isinstance(layer, LoraLinear):
        return frozen_linear(weight.to(dtype), bias)
    down, up = _adapter(layer)
    if dtype == torch.float32:
        return frozen_linear(torch.addmm(weight, up, down), bias)
    # Merged into bf16 weights, most of a small update would round away.
    base, down, up = frozen_linear(weight.to(dtype), bias), down.to(dtype), up.to(dtype)
    return lambda inputs: base(inputs).add_(linear(linear(inputs, down), up))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch also flips `requires_grad`, which FSDP does not expect to change."""
    adapted = [layer for layer in linear_layers(model) if isinstance(layer, LoraLinear)]
    try:
        for layer in adapted:
            layer.forward = partial(_forward, layer.base_layer)
        yield
    finally:
        for layer in adapted:
            layer.forward = partial(_forward, layer)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_activations(model: nn.Module) -> None:
    """Recompute each block in the backward pass.

    transformers' own switch works only in training mode, which would turn dropout on.
    """
    for block in blocks_of(model):
        block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
