"""PPO (Schulman et al. 2017): several epochs on each rollout of min(wA, clip(w, 1 − ε, 1 + ε) A)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from classic.algorithms.a2c import A2C
from classic.algorithms.base import Metrics
from classic.algorithms.shared import loss_extras, minibatches, with_advantages
from classic.batch import Batch
from classic.core.advantages import whiten
from classic.core.kl import k3
from classic.core.value import value_loss
from classic.runtime.hooks import Extras


class PPO(A2C):
    """The networks and the optimiser are A2C's."""

    config: Any
    overridable: ClassVar[tuple[str, ...]] = ("policy_loss",)

    def policy_losses(self, current: Tensor, old: Tensor, advantages: Tensor, extras: Extras) -> Tensor:
        return self.overrides.policy_losses(current - old, advantages, self.config.clip, self.config.clip, extras)

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        observations, actions, advantages, targets = with_advantages(batch, self.critic, config)
        with torch.no_grad():
            old = self.actor(observations).log_prob(actions)
        rollout = [observations, actions, old, whiten(advantages), targets]
        for _ in range(config.epochs):
            for minibatch in minibatches(rollout, config.batch_size, self.random):
                metrics = self.gradient_step(*minibatch)
        with torch.no_grad():
            return metrics | {"kl": k3(old, self.actor(observations).log_prob(actions)).mean()}

    def gradient_step(
        self, observations: Tensor, actions: Tensor, old: Tensor, advantages: Tensor, targets: Tensor
    ) -> Metrics:
        distribution = self.actor(observations)
        critic_losses = value_loss(self.critic(observations).squeeze(1), targets)
        current = distribution.log_prob(actions)
        losses = self.policy_losses(current, old, advantages, loss_extras(distribution, current, old))
        losses = losses.add(critic_losses, alpha=self.config.value_coef)
        if self.config.entropy_coef:
            losses = losses - self.config.entropy_coef * distribution.entropy()
        return {
            "loss": losses,
            "grad_norm": self.optimiser.minimise(losses, self.lr),
            "value_loss": critic_losses,
        }
