"""TD3 (Fujimoto et al. 2018): three remedies for DDPG's overestimates.

The target takes the lower of twin critics, at an action with clipped noise, and the actor moves less often.
"""

from torch import Tensor

from classic.algorithms.base import Metrics
from classic.algorithms.ddpg import DDPG
from classic.batch import Batch
from classic.distributions import normal_like


class TD3(DDPG):
    critic_count = 2

    def target_actions(self, next_observations: Tensor) -> Tensor:
        actions, limit = super().target_actions(next_observations), self.config.target_noise_clip
        noise = (self.config.target_noise * normal_like(actions, self.generator)).clamp_(-limit, limit)
        return (actions + noise).clamp_(-1, 1)

    def update(self, batch: Batch) -> Metrics:
        metrics = self.update_critics(batch)
        if (self.updates + 1) % self.config.actor_delay == 0:
            metrics |= self.update_actor(batch)
        return metrics
