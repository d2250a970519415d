"""SAC (Haarnoja et al. 2018): SVG for the maximum-entropy objective, with twin critics.

The target is r + γ (min Q(x′, a′) − α log π(a′ | x′)), and α is tuned so that the entropy meets a target.
"""

import math

import torch
from torch import nn

from classic.algorithms.base import Metrics
from classic.algorithms.svg import SVG
from classic.batch import Batch
from classic.optimiser import Adam


class SAC(SVG):
    critic_count = 2

    def build(self) -> None:
        super().build()
        self.log_alpha = nn.ParameterList([torch.tensor(math.log(self.config.initial_alpha), device=self.device)])
        self.alpha_optimiser = Adam(self.log_alpha)
        target = self.config.target_entropy
        self.target_entropy = -self.task.actions.size if target is None else target

    def update(self, batch: Batch) -> Metrics:
        alpha = math.exp(self.alpha_optimiser.flat)
        metrics = self.improve(batch, actor_bonus=alpha, target_bonus=alpha)
        # The loss is log α × (entropy − target), so its gradient is that excess.
        excess = metrics["entropy"].mean(0, keepdim=True) - self.target_entropy
        self.alpha_optimiser.step(excess, self.lr)
        return metrics | {"alpha": alpha}
