"""Policy losses, in terms of the importance ratio w = current / old."""

import torch
from torch import Tensor
from torch.nn import functional

# e²⁰ is past any ratio that carries information, and far enough from overflow that 0 × ratio is 0.
MAX_LOG_RATIO = 20.0


def bounded(log_ratio: Tensor) -> Tensor:
    """The log-ratio, held where its exponential is finite."""
    return functional.hardtanh(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)  # a clamp with a quicker gradient


def surrogate(log_ratio: Tensor, advantages: Tensor) -> Tensor:
    """−wA, the importance-weighted advantage. It needs a trust region around it. Tensors are [...]."""
    return -bounded(log_ratio).exp() * advantages


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """−min(wA, clip(w, 1 − ε_low, 1 + ε_high) A) (Schulman et al. 2017). Tensors are [...]."""
    ratio, costs = bounded(log_ratio).exp(), -advantages
    # The clipped term wins only where the ratio is at a bound, so it never has a gradient.
    plain, clipped = ratio * costs, ratio.detach().clamp(1 - clip_low, 1 + clip_high) * costs
    return torch.where(plain >= clipped, plain, clipped)


def sequence_log_ratio(log_ratio: Tensor, lengths: Tensor) -> Tensor:
    """Give every token its sequence's mean log-ratio: GSPO (Zheng et al. 2025). [N], [B] → [N]."""
    sequence = torch.repeat_interleave(lengths, output_size=len(log_ratio))
    totals = torch.segment_reduce(log_ratio, "sum", lengths=lengths)  # `index_add` sums in any order on a GPU.
    return (totals / lengths)[sequence]


def sampler_correction(old: Tensor, sampler: Tensor, cap: float = 2.0) -> Tensor:
    """min(old / sampler, cap): the truncated importance weight for a sampler that rounds differently."""
    return (old - sampler).detach().exp().clamp(max=cap)
