"""The critic's loss."""

import torch
from torch import Tensor


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """½ (V − target)², with the target held fixed. Tensors are [...]."""
    return 0.5 * (values - targets.detach()).square()


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """`value_loss`, with nothing to gain from moving V further than `clip` from its old value."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum(value_loss(values, targets), value_loss(clipped, targets))
