"""RMSNorm, the rotary embedding and the SwiGLU gate, with their gradients."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """x / √(mean x² + ε) × weight, in `dtype`."""
    return _FusedNorm.apply(inputs.contiguous(), weight, eps, dtype)


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.eps, output, width = eps, torch.empty_like(inputs, dtype=dtype), len(weight)
        _norm[(inputs.numel() // width,)](inputs, weight, output, eps, width, **_row_options(width))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad_inputs, width = torch.empty_like(inputs), len(weight)
        terms = torch.empty_like(inputs, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        operands = inputs, weight, grad.contiguous(), grad_inputs, terms
        _norm_gradient[(inputs.numel() // width,)](*operands, ctx.eps, width, **_row_options(width))
        return grad_inputs, None if terms is None else terms.view(-1, width).sum(0), None, None


def _row_options(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"block": block, "num_warps": min(max(block // 256, 1), 8)}


@triton.jit
def _norm(inputs, weight, output, eps, width: tl.constexpr, block: tl.constexpr):
    columns = tl.arange(0, block)
    places, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x = tl.load(inputs + places, inside, 0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / width + eps)
    tl.store(output + places, normed * tl.load(weight + columns, inside, 0), inside)


@triton.jit
def _norm_gradient(inputs, weight, grad, grad_inputs, weight_terms, eps, width: tl.constexpr, block: tl.constexpr):
    columns = tl.arange(0, block)
    places, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x, grad_output = tl.load(inputs + places, inside, 0).to(tl.float32), tl.load(grad + places, inside, 0)
    scale = tl.rsqrt(tl.sum(x * x) / width + eps)
    normed, grad_normed = x * scale, grad_output.to(tl.float32) * tl.load(weight + columns, inside, 0)
    tl.store(grad_inputs + places, scale * (grad_normed - normed * tl.sum(grad_normed * normed) / width), inside)
    if weight_terms is not None:
        tl.store(weight_terms + places, grad_output * normed, inside)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Queries and keys [1, heads, tokens, D], and cosines and sines [1, tokens, D] → both rotated, in `dtype`."""
    return _Rotation.apply(query, key, cos.contiguous(), sin.contiguous(), dtype)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = query.dtype
        return _rotated(query, key, cos, sin, dtype, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotated(grad_query, grad_key, cos, sin, ctx.dtype, transposed=True), None, None, None


def _rotated(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, *, transposed: bool
) -> tuple[Tensor, Tensor]:
    (_, heads, tokens, size), kv_heads = query.shape, key.shape[1]
    new_query, new_key = (query.new_empty(1, tokens, count, size, dtype=dtype) for count in (heads, kv_heads))
    operands = query, query.stride(), new_query, key, key.stride(), new_key, cos, sin
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    _rotation[(tokens,)](*operands, heads, kv_heads, size // 2, *blocks, transposed)
    return new_query.transpose(1, 2), new_key.transpose(1, 2)


@triton.jit
def _rotation(
    query,
    query_strides,
    new_query,
    key,
    key_strides,
    new_key,
    cos,
    sin,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    half: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
    transposed: tl.constexpr,
):
    head, column = tl.arange(0, head_block)[:, None].to(tl.int64), tl.arange(0, block)[None, :]
    angles, inside = tl.program_id(0) * 2 * half + column, column < half
    cosines = tl.load(cos + angles, inside).to(tl.float32), tl.load(cos + angles + half, inside).to(tl.float32)
    sines = tl.load(sin + angles, inside).to(tl.float32), tl.load(sin + angles + half, inside).to(tl.float32)
    if transposed:
        sines = -sines[1], -sines[0]
    _rotate_heads(query, query_strides, new_query, cosines, sines, head, column, heads, half)
    _rotate_heads(key, key_strides, new_key, cosines, sines, head, column, kv_heads, half)


@triton.jit
def _rotate_heads(vectors, strides, output, cosines, sines, head, column, heads: tl.constexpr, half: tl.constexpr):
    token, inside = tl.program_id(0).to(tl.int64), (head < heads) & (column < half)
    vectors += head * strides[1] + token * strides[2] + column * strides[3]
    first, second = tl.load(vectors, inside), tl.load(vectors + half * strides[3], inside)
    output += (token * heads + head) * 2 * half + column
    tl.store(output, first * cosines[0] - second * sines[0], inside)
    tl.store(output + half, second * cosines[1] + first * sines[1], inside)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) × up. The two may be halves of one matmul's output."""
    return _SwiGLU.apply(gate.flatten(0, -2), up.flatten(0, -2)).view(gate.shape)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        output, (rows, width) = gate.new_empty(gate.shape), gate.shape
        _gate[rows, triton.cdiv(width, _BLOCK)](gate, gate.stride(0), up, up.stride(0), output, width, _BLOCK)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = (each.contiguous() for each in ctx.saved_tensors)
        grad_gate, grad_up, count = torch.empty_like(gate), torch.empty_like(up), gate.numel()
        _gate_gradient[(triton.cdiv(count, _BLOCK),)](gate, up, grad.contiguous(), grad_gate, grad_up, count, _BLOCK)
        return grad_gate, grad_up


@triton.jit
def _gate(gates, gate_stride, ups, up_stride, output, width, block: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    gate = tl.load(gates + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, inside)
    tl.store(output + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _gate_gradient(gates, ups, grad, grad_gates, grad_ups, count, block: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = places < count
    gate, grad_output = tl.load(gates + places, inside).to(tl.float32), tl.load(grad + places, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(grad_gates + places, grad_output * tl.load(ups + places, inside) * slope, inside)
    tl.store(grad_ups + places, grad_output * gate * sigmoid, inside)
