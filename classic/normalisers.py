"""Running statistics for observations and rewards. They move only when `observe` is called, in training."""

import numpy as np
import torch
from torch import Tensor, nn

from classic.batch import Batch

CLIP = 10.0


class Normaliser(nn.Module):
    """(x − mean) / std over everything observed so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("scale", torch.ones(size))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)

    def observe(self, values: Tensor) -> None:
        """Merge in the moments of [N, size] values (Chan et al. 1979)."""
        if not len(values):
            return
        variance, mean = torch.var_mean(values, 0, correction=0)
        share, shift = len(values) / int(self.count.add_(len(values))), mean - self.mean
        self.variance.lerp_(variance, share).addcmul_(shift, shift, value=share * (1 - share))
        self.mean.add_(shift, alpha=share)
        # What has never varied is left unscaled, and not blown up.
        self.scale = torch.where(self.variance > 1e-12, self.variance, 1.0).rsqrt()


class RewardScaler(nn.Module):
    """Divides rewards by the standard deviation of a running discounted sum of them (Engstrom et al. 2020)."""

    def __init__(self, envs: int, gamma: float) -> None:
        super().__init__()
        self.statistics, self.gamma = Normaliser(1), gamma
        self.sums = np.zeros(envs, np.float32)

    def forward(self, rewards: Tensor) -> Tensor:
        return (rewards * self.statistics.scale).clamp_(-CLIP, CLIP)

    def observe(self, rollout: Batch) -> None:
        sums, going_on = rollout.rewards.cpu().numpy().copy(), ~rollout.ended.cpu().numpy()
        for now, continues, real in zip(sums, going_on, rollout.real.cpu().numpy(), strict=True):
            now += self.gamma * self.sums
            self.sums = now * (continues & real)
        self.statistics.observe(torch.from_numpy(sums).to(rollout.real.device)[rollout.real][:, None])
