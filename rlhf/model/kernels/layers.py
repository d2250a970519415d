"""Faster or leaner `forward`s for a stock model's layers. Weights, names and classes stay as they are."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from classic.runtime.kernels.matmul import linear
from rlhf.model.kernels.precision import cast_weight, compute_dtype, rounded

ADAPTER = "default"


def linear_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost layers that are plain matmuls. A subclass may do more, so it keeps its own `forward` and PEFT's."""
    for child in model.children():
        if type(base_of(child)) in (nn.Linear, Conv1D):
            yield child
        else:
            yield from linear_layers(child)


def weight_and_bias(layer: nn.Module, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor | None]:
    """The [out, in] weight, whichever way round the layer stores it, without any adapter."""
    base = base_of(layer)
    weight, bias = base.weight, base.bias
    if dtype:
        weight, bias = cast_weight(weight, dtype), None if bias is None else bias.to(dtype)
    return (weight.T if isinstance(base, Conv1D) else weight), bias


def base_of(layer: nn.Module) -> Any:
    return layer.base_layer if type(layer) is LoraLinear else layer


def merged_weight(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """The [out, in] weight with its adapter added, in `dtype`."""
    base = base_of(layer)
    weight, is_transposed = base.weight, isinstance(base, Conv1D)
    if isinstance(layer, LoraLinear) and not layer.disable_adapters:
        down, up = _adapter(layer)
        weight = weight.to(torch.float32, copy=True).addmm_(*((down.T, up.T) if is_transposed else (up, down)))
    weight = rounded(weight, dtype)
    return weight.T if is_transposed else weight


def use_fast_matmuls(model: nn.Module) -> None:
    for layer in linear_layers(model):
        layer.forward = partial(_forward, layer)


def _forward(layer: nn.Module, inputs: Tensor) -> Tensor:
    dtype = compute_dtype(inputs)
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    weight, bias = weight_and_bias(layer, dtype)
    if not isinstance(layer, LoraLinear):
        output = linear(rows, weight, bias)
    elif dtype == torch.float32:
        output = linear(rows, weight, bias)
        if (
            not layer.disable_adapters
        ):  # In place: PEFT's own forward makes three more passes over the output, to scale, add and cast.
            down, up = _adapter(layer)
            output.addmm_(linear(rows, down), up.T)
    else:
        # A small update would round away if it were added to the base's rounded output, so it goes in first.
        # With the adapter off the same kernel runs on zeros, which makes the KL exactly 0 before training.
        if not layer.disable_adapters:
            down, up = _adapter(layer)
            output = linear(linear(rows, down.to(dtype)), up.to(dtype))
        else:
            output = rows.new_zeros(len(rows), len(weight))
        output.addmm_(rows, weight.T)
        if bias is not None:
            output += bias
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _adapter(layer: LoraLinear) -> tuple[Tensor, Tensor]:
    return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight * layer.scaling[ADAPTER]


def use_fp32(layer: nn.Module) -> None:
    """Run a linear layer in fp32, under autocast too."""
    layer.float()
    layer.forward = partial(_forward_in_fp32, layer)


def _forward_in_fp32(layer: nn.Module, inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return _forward(layer, inputs)


def use_fp32_residual(model: Any) -> None:
    """Blocks add to the embeddings, so the sum stays in fp32 as it does under autocast with fp32 weights."""
    model.get_input_embeddings().register_forward_hook(lambda _layer, _inputs, output: output.float())


def narrow_weights(trunk: nn.Module, dtype: torch.dtype) -> None:
    """For a model that is only read: store its weights in half precision, if no matmul in `dtype` changes by it."""
    for layer in linear_layers(trunk):
        weight: Tensor = layer.weight  # type: ignore[assignment]
        if dtype != torch.float32:
            weight.data = rounded(weight, dtype)
        elif torch.equal(narrow := weight.data.bfloat16(), weight):  # Most checkpoints were saved in bf16.
            weight.data = narrow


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
