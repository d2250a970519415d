"""The softmax over a vocabulary, read straight from the output layer's half-precision result.

A logit is cap × tanh(projected × scale / cap) / temperature, or without a cap, projected × scale / temperature.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def logsumexp(projected: Tensor, scale: float, cap: float | None, temperature: float) -> Tensor:
    """Of each row's logits. [N, V] → [N]."""
    return _by_block(projected, scale, cap, temperature).logsumexp(1)


def logprob_gradient_(
    projected: Tensor,
    columns: Tensor,
    normaliser: Tensor,
    grad: Tensor,
    scale: float,
    cap: float | None,
    temperature: float,
) -> Tensor:
    """Overwrite `projected` with the gradient of the log-probs at `columns`, which may lie outside of it."""
    rows, width = projected.shape
    operands = projected, columns, normaliser, grad.contiguous()
    _logprob_gradient[rows, triton.cdiv(width, _BLOCK)](*operands, width, float(scale), cap, float(temperature), _BLOCK)
    return projected


def draw(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, by inverting the distribution. [N, V], [N, draws] → twice [N, draws]."""
    blocks, uniforms = _by_block(logits, 1.0, None, temperature), uniforms.contiguous()
    tokens, logprobs = torch.empty_like(uniforms, dtype=torch.long), torch.empty_like(uniforms)
    sizes = logits.shape[1], blocks.shape[1], triton.next_power_of_2(blocks.shape[1]), _BLOCK
    _draw[uniforms.shape](logits, blocks, uniforms, tokens, logprobs, float(temperature), *sizes)
    return tokens, logprobs


def _by_block(projected: Tensor, scale: float, cap: float | None, temperature: float) -> Tensor:
    rows, width = projected.shape
    result = projected.new_empty(rows, triton.cdiv(width, _BLOCK), dtype=torch.float32)
    _block_logsumexp[result.shape](projected, result, width, float(scale), cap, float(temperature), _BLOCK)
    return result


@triton.jit
def _logits(projected, scale, cap, temperature):
    """The logits, and their derivative."""
    logits, slope = projected.to(tl.float32) * scale, scale / temperature
    if cap is not None:
        tanh = 2 * tl.sigmoid(2 * logits / cap) - 1
        logits, slope = cap * tanh, slope * (1 - tanh * tanh)
    return logits * (1 / temperature), slope


@triton.jit
def _logsumexp(values):
    peak = tl.maximum(tl.max(values), -1e30)  # All of them may be −∞.
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _block_logsumexp(projected, result, width, scale, cap, temperature, block: tl.constexpr):
    row, words = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    logits, _ = _logits(tl.load(projected + row * width + words, words < width, 0), scale, cap, temperature)
    total = _logsumexp(tl.where(words < width, logits, -float("inf")))
    tl.store(result + row * tl.num_programs(1) + tl.program_id(1), total)


@triton.jit
def _logprob_gradient(projected, columns, normaliser, grad, width, scale, cap, temperature, block: tl.constexpr):
    row, words = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    places = projected + row * width + words
    logits, slope = _logits(tl.load(places, words < width, 0), scale, cap, temperature)
    one_hot, softmax = (words == tl.load(columns + row)).to(tl.float32), tl.exp(logits - tl.load(normaliser + row))
    tl.store(places, (one_hot - softmax) * slope * tl.load(grad + row), words < width)


@triton.jit
def _draw(
    logits,
    blocks,
    uniforms,
    tokens,
    logprobs,
    temperature,
    width,
    block_count,
    most_blocks: tl.constexpr,
    block: tl.constexpr,
):
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, most_blocks)
    place = row * tl.num_programs(1) + tl.program_id(1)
    masses = tl.load(blocks + row * block_count + numbers, numbers < block_count, -float("inf"))
    normaliser = _logsumexp(masses)
    chosen, remainder = _invert(tl.exp(masses - normaliser), tl.load(uniforms + place), numbers)
    words = chosen * block + tl.arange(0, block)
    within = tl.load(logits + row * width + words, words < width, -float("inf")).to(tl.float32) * (1 / temperature)
    token, _ = _invert(tl.exp(within - normaliser), remainder, words)
    tl.store(tokens + place, token)
    tl.store(logprobs + place, tl.sum(tl.where(words == token, within, 0)) - normaliser)


@triton.jit
def _invert(probabilities, target, labels):
    """The last possible outcome whose share starts at or before the target, and how far into it the target lies."""
    starts = tl.cumsum(probabilities, 0) - probabilities
    is_possible = probabilities > 0
    first = tl.min(tl.where(is_possible, labels, tl.max(labels) + 1))  # In case rounding puts all starts too late.
    label = tl.max(tl.where(is_possible & ((starts <= target) | (labels == first)), labels, tl.min(labels)))
    return label, target - tl.sum(tl.where(labels == label, starts, 0))
