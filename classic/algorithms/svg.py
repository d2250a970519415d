"""SVG(0) (Heess et al. 2015): DDPG with a stochastic actor, differentiated through its noise.

The critic's target is r + γ Q(x′, a′) with a′ sampled. The entropy bonus is fixed, and the actor's alone.
"""

from typing import Any

import torch

from classic.actors import SquashedActor
from classic.algorithms.base import Algorithm, Metrics
from classic.batch import Batch
from classic.core.returns import td_target
from classic.critics import Critics
from classic.optimiser import Adam


class SVG(Algorithm[Any]):
    serves = "continuous"
    critic_count = 1

    def build(self) -> None:
        config = self.config
        self.actor = SquashedActor(self.task, config.hidden).to(self.device)
        self.optimiser = Adam(self.actor, max_grad_norm=config.max_grad_norm)
        self.critics = Critics(self.critic_count, self.task, config.hidden, self.device, config.max_grad_norm)
        self.set_policy(self.actor.body, "tanh")

    def update(self, batch: Batch) -> Metrics:
        return self.improve(batch, self.config.entropy_coef, target_bonus=0.0)

    @torch.inference_mode()
    def improve(self, batch: Batch, actor_bonus: float, target_bonus: float) -> Metrics:
        """Update the critics, then the actor. The two bonuses are weights on −log π."""
        draw = self.actor.sample(torch.cat([batch.observations, batch.next_observations]), self.generator)
        (actions, next_actions), (entropy, next_entropy) = draw.actions.chunk(2), (-draw.logprobs).chunk(2)
        next_values = self.critics.target_value(batch.next_observations, next_actions)
        next_values.add_(next_entropy, alpha=target_bonus)
        targets = td_target(batch.rewards, next_values, batch.terminated, self.config.gamma)
        metrics = self.critics.fit(batch.observations, batch.actions, targets, self.lr)

        values, slopes = self.critics.values_and_slopes(batch.observations, actions)
        self.optimiser.step(self.actor.gradient(draw, slopes, actor_bonus), self.lr)
        self.critics.move_targets(self.config.tau)
        return metrics | {"value": values, "entropy": entropy}
