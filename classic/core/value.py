"""The critic's loss."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """½ (V − target)², with the target held fixed. Tensors are [...]."""
    return functional.huber_loss(values, targets.detach(), reduction="none", delta=math.inf)  # in one kernel


def value_slope(values: Tensor, targets: Tensor) -> Tensor:
    """∂ `value_loss` / ∂V. The algorithms with replay learn from this, without autograd, so change both together."""
    return values - targets


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """`value_loss`, with nothing to gain from moving V further than `clip` from its old value."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum(value_loss(values, targets), value_loss(clipped, targets))
