"""PPO with a penalty (Schulman et al. 2017): wA − β KL(old‖current), with β steered to a target KL."""

from torch import Tensor

from classic.algorithms.base import Metrics
from classic.algorithms.ppo import PPO
from classic.batch import Batch
from classic.core.kl import KLController, k3
from classic.core.policy import surrogate
from classic.runtime.hooks import Extras


class PPOPenalty(PPO):
    overridable = ()

    def build(self) -> None:
        super().build()
        # At this gain β moves by up to half in one rollout, about as fast as in the paper.
        self.controller = KLController(self.config.kl_coef, self.config.kl_target, gain=2.5)

    def policy_losses(self, current: Tensor, old: Tensor, advantages: Tensor, extras: Extras) -> Tensor:
        return surrogate(current - old, advantages) + self.controller.coef * k3(old, current)

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        self.controller.update(float(metrics["kl"]))
        return metrics | {"kl_coef": self.controller.coef}
