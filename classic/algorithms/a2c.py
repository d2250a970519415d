"""A2C (Mnih et al. 2016): one step along A ∇ log π for each rollout, with a learned V and an entropy bonus."""

from classic.actors import Actor
from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import state_critic, with_advantages
from classic.batch import Batch
from classic.config import A2CConfig
from classic.core.value import value_loss
from classic.optimiser import Adam


class A2C(Algorithm[A2CConfig]):
    def build(self) -> None:
        self.horizon = self.config.horizon
        self.actor = Actor(self.task, self.config.hidden).to(self.device)
        self.critic = state_critic(self.task, self.config)
        self.optimiser = Adam(self.actor, self.critic, max_grad_norm=self.config.max_grad_norm, eps=1e-5)
        self.set_policy(self.actor.body)

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        observations, actions, advantages, targets = with_advantages(batch, self.critic, config)
        distribution = self.actor(observations)
        critic_losses = value_loss(self.critic(observations).squeeze(1), targets)
        losses = (-advantages * distribution.log_prob(actions)).add(critic_losses, alpha=config.value_coef)
        if config.entropy_coef:
            losses = losses - config.entropy_coef * distribution.entropy()
        return {
            "loss": losses,
            "grad_norm": self.optimiser.minimise(losses, self.lr),
            "value_loss": critic_losses,
        }
