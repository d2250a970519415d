"""Matmuls by the fastest route on this machine.

On x86, torch sends fp32 matmuls to MKL, which runs at half of oneDNN's speed on AMD processors. torch
has no public switch for that, so this file calls the oneDNN operators that its own compiler emits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS)
)
# oneDNN also emulates bf16 on processors that lack its instructions, at a sixth of fp32's speed.
HAS_FAST_BF16 = (
    _HAS_ONEDNN
    and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
)
# Below these sizes, oneDNN's cost per call outweighs its speed.
_FEWEST_WEIGHTS, _FEWEST_MULTIPLICATIONS = 2**14, 2**22


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weightᵀ + bias, as `torch.nn.functional.linear`. [..., I], [O, I] → [..., O]."""
    if _suits_onednn(inputs, weight, weight.shape[0]):
        return (_Linear.apply if torch.is_grad_enabled() else _onednn)(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def prefers_single_matrices(inputs: Tensor, weights: Tensor) -> bool:
    """Whether `batched_linear` would be faster on one matrix at a time."""
    large = inputs.shape[1] * inputs.shape[2] * weights.shape[1] >= _FEWEST_MULTIPLICATIONS
    return large and _HAS_ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32


def batched_linear(inputs: Tensor, weights: Tensor) -> Tensor:
    """Without gradients. [B, N, I], [B, O, I] → [B, N, O]."""
    if prefers_single_matrices(inputs, weights):
        if len(inputs) == 1:
            return _onednn(inputs, weights[0], None)
        return torch.stack([_onednn(rows, weight, None) for rows, weight in zip(inputs, weights, strict=True)])
    return torch.bmm(inputs, weights.mT)


def matmul_functions(largest_weight: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """`torch.mm` and `torch.addmm`, or where weights are large enough to gain, the same by way of `linear`."""
    return (torch.mm, torch.addmm) if largest_weight < _FEWEST_WEIGHTS else (_mm, _addmm)


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if _suits_onednn(left, right, right.shape[1]):
        return linear(left, right.t())
    if _has_few_columns(right) and not left.is_contiguous():
        return torch.mm(right.t(), left.t()).t()
    return torch.mm(left, right)


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if _suits_onednn(left, right, right.shape[1]):
        return linear(left, right.t(), bias)
    return torch.addmm(bias, left, right.t().contiguous().t() if _has_few_columns(right) else right)


def _has_few_columns(right: Tensor) -> bool:
    """For so narrow a result, MKL is three to five times as fast with the operands laid out the other way round."""
    return 1 < right.shape[1] < 8 and right.is_cpu


def addmm_relu(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """relu(left @ right + bias), without gradients. oneDNN does it in one pass."""
    if _suits_onednn(left, right, right.shape[1]):
        return _onednn(left, right.t(), bias, "relu")
    return torch.addmm(bias, left, right).relu_()


def frozen_linear(weight: Tensor, bias: Tensor | None) -> tuple[Callable[[Tensor], Tensor], bool]:
    """A linear map for many calls without gradients, and whether it reads a copy laid out for the processor."""
    is_fast = {torch.float32: _HAS_ONEDNN, torch.bfloat16: HAS_FAST_BF16}.get(weight.dtype)
    if is_fast and weight.is_cpu:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)  # the usual rows a call
        return partial(_onednn, weight=packed, bias=bias), True
    return partial(functional.linear, weight=weight, bias=bias), False


def _suits_onednn(inputs: Tensor, weight: Tensor, outputs: int) -> bool:
    return (
        weight.numel() >= _FEWEST_WEIGHTS
        and inputs.numel() * outputs >= _FEWEST_MULTIPLICATIONS
        and _HAS_ONEDNN
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            linear(grad, weight.T) if for_inputs else None,
            linear(rows.T, inputs.reshape(len(rows), -1).contiguous().T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
