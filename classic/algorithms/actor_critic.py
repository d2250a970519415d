"""Online actor-critic (Barto et al. 1983): the actor and the critic both learn from every transition.

With a V critic, the actor follows δ ∇ log π, where δ is the TD error. With a Q critic, learned by SARSA,
it follows Q(x, a) ∇ log π, which has no baseline and is far noisier.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from classic.actors import Actor
from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import NextActions
from classic.batch import Batch
from classic.config import ActorCriticConfig
from classic.core.returns import td_target
from classic.core.value import value_loss
from classic.networks import MLP
from classic.optimiser import Adam


class ActorCritic(Algorithm[ActorCriticConfig]):
    def build(self) -> None:
        config, task = self.config, self.task
        inputs = task.observations.size + (task.actions.size if config.critic == "q" else 0)
        self.actor = Actor(task, config.hidden).to(self.device)
        self.critic = MLP([inputs, *config.hidden, 1], "relu").to(self.device)
        self.actor_optimiser = Adam(self.actor, max_grad_norm=config.max_grad_norm)
        self.critic_optimiser = Adam(self.critic, max_grad_norm=config.max_grad_norm)
        self.next_actions = NextActions()
        self.set_policy(self.actor.body)

    def act(self, features: np.ndarray) -> np.ndarray:
        return self.next_actions.keep(super().act(features))

    def value(self, observations: Tensor, actions: Tensor) -> Tensor:
        if self.config.critic == "q":
            codes = actions if self.task.actions.continuous else functional.one_hot(actions, self.task.actions.size)
            observations = torch.cat([observations, codes], 1)
        return self.critic(observations).squeeze(1)

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        observations, actions, rewards, next_observations, terminated = batch.experience()
        with torch.no_grad():
            next_actions = actions  # a V critic does not look at them
            if config.critic == "q":
                outputs = self.actor.body(next_observations).numpy(force=True)
                next_actions = self.next_actions.promise(batch, self.actor.explore(outputs, self.random))
            targets = td_target(rewards, self.value(next_observations, next_actions), terminated, config.gamma)
        values = self.value(observations, actions)
        critic_loss = value_loss(values, targets).mean()
        signal = (values if config.critic == "q" else targets - values).detach()
        loss = -(signal * self.actor(observations).log_prob(actions)).mean()
        self.critic_optimiser.minimise(critic_loss, self.annealed(config.critic_lr))
        return {
            "loss": loss,
            "grad_norm": self.actor_optimiser.minimise(loss, self.lr),
            "value_loss": critic_loss,
        }
