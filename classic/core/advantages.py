"""How much better an action was than expected: by a critic, or by the rest of its group."""

import torch
from torch import Tensor

from classic.core.returns import discounted_returns, td_target


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    ended: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Aₜ = Σₗ (γλ)ˡ δₜ₊ₗ with δ = r + γ V(x′) − V(x) (Schulman et al. 2016). Tensors are [T, ...].

    At λ = 1 this is the n-step advantage, with n the steps left in the batch.
    """
    errors = td_target(rewards, next_values, terminated, gamma) - values
    return discounted_returns(errors, ended, gamma * gae_lambda)


def group_advantages(rewards: Tensor, *, divide_by_std: bool = True, leave_one_out: bool = False) -> Tensor:
    """(r − group mean) / (group std + 10⁻⁴) (Shao et al. 2024). [P, G] → [P, G].

    Dr. GRPO drops the division; RLOO also leaves each member out of its own baseline.
    A NaN marks a member with no reward: it joins no statistic, and its advantage is 0.
    """
    missing = rewards.isnan()
    members = (~missing).sum(-1, keepdim=True)
    others = (members - 1).clamp(min=1)
    # Measured from one of the group's own rewards, equal rewards give exactly 0, not rounding noise.
    shifted = rewards - rewards.masked_fill(missing, -torch.inf).amax(-1, keepdim=True)
    centred = (shifted - shifted.nanmean(-1, keepdim=True)).masked_fill(missing, 0.0)
    advantages = centred * members / others if leave_one_out else centred
    if divide_by_std:
        std = (centred.square().sum(-1, keepdim=True) / others).sqrt()
        return advantages / (std + 1e-4)
    return advantages


def whiten(advantages: Tensor) -> Tensor:
    """Shift and scale to mean 0 and standard deviation 1. A lone value has neither, and is kept."""
    if advantages.numel() < 2:
        return advantages
    std, mean = torch.std_mean(advantages)
    return (advantages - mean) / (std + 1e-8)
