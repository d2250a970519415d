"""REINFORCE (Williams 1992): ∇J = E Σₜ γᵗ (G − b) ∇ log π(aₜ | xₜ), from whole episodes."""

import torch
from torch import Tensor

from classic.actors import Actor
from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import state_critic
from classic.batch import Batch
from classic.config import ReinforceConfig
from classic.core.returns import discounted_returns
from classic.core.value import value_loss
from classic.optimiser import Adam

CRITIC_UPDATES = 10


class Reinforce(Algorithm[ReinforceConfig]):
    horizon = None

    def build(self) -> None:
        self.actor = Actor(self.task, self.config.hidden).to(self.device)
        self.optimiser = Adam(self.actor, max_grad_norm=self.config.max_grad_norm)
        if self.config.baseline == "learned":
            self.critic = state_critic(self.task, self.config)
            self.critic_optimiser = Adam(self.critic, max_grad_norm=self.config.max_grad_norm)
        self.set_policy(self.actor.body)

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        returns = discounted_returns(batch.rewards * batch.real, batch.ended, config.gamma)
        if not config.return_to_go:
            returns = returns[0].expand_as(returns)
        # The whole episode's return is discounted from its start, so it has the γᵗ in it already.
        decay = config.gamma if config.discount_weight and config.return_to_go else 1.0
        weights = decay ** torch.arange(len(returns), device=self.device)[:, None].expand_as(returns)
        observations, actions, returns, weights = batch.transitions(batch.observations, batch.actions, returns, weights)

        advantages = returns - self.baseline(observations, returns)
        # Divided by the episodes and not by their steps, whose number depends on the actions.
        loss = -(weights * advantages * self.actor(observations).log_prob(actions)).sum() / config.num_envs
        return {"loss": loss, "grad_norm": self.optimiser.minimise(loss, self.lr)}

    def baseline(self, observations: Tensor, returns: Tensor) -> Tensor | float:
        if self.config.baseline == "none":
            return 0.0
        if self.config.baseline == "constant":
            return self.config.baseline_value
        if self.config.baseline == "mean":
            return returns.mean()
        values = self.critic(observations).detach()[:, 0]  # from before it has seen these returns
        for _ in range(CRITIC_UPDATES):
            self.critic_optimiser.minimise(value_loss(self.critic(observations)[:, 0], returns).mean(), self.lr)
        return values
