"""Losses on a chosen and a rejected answer. Tensors are [B]."""

from torch import Tensor
from torch.nn import functional


def bradley_terry(chosen: Tensor, rejected: Tensor, margin: Tensor | float = 0.0) -> Tensor:
    """−log σ(r_chosen − r_rejected − margin) (Bradley and Terry 1952).

    DPO (Rafailov et al. 2023) is this loss on the implicit rewards β log(current / reference).
    """
    return -functional.logsigmoid(chosen - rejected - margin)


def centring(chosen: Tensor, rejected: Tensor) -> Tensor:
    """(r_chosen + r_rejected)², which fixes the shift that preferences leave free (Eisenstein et al. 2023)."""
    return (chosen + rejected).square()
