"""Returns and bootstrapped targets.

`terminated` means that nothing follows a step. `ended` means that the episode stopped there for any
reason, a time limit included. Termination cuts the bootstrap; any end cuts a sum over time.
"""

import torch
from torch import Tensor


def discounted_returns(rewards: Tensor, ended: Tensor, gamma: float) -> Tensor:
    """Gₜ = Σₗ γˡ rₜ₊ₗ, up to the end of each episode. Tensors are [T, ...]."""
    returns = rewards.clone()
    discounts = torch.full_like(rewards, gamma).masked_fill_(ended, 0.0)[:-1]
    # Each round doubles how far every sum reaches, so T steps take log₂ T tensor operations.
    reach = 1
    while reach < len(returns):
        returns[:-reach].add_(discounts * returns[reach:])
        discounts = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return returns


def td_target(rewards: Tensor, next_values: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """r + γ V(x′), or r alone at termination. No gradient flows through it. Tensors are [...]."""
    return rewards.add(next_values.detach().masked_fill(terminated, 0.0), alpha=gamma)
