"""GRPO (Shao et al. 2024): episodes from one start are each other's baseline, so there is no critic."""

import torch
from torch import Tensor

from classic.actors import Actor
from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import loss_extras
from classic.batch import Batch
from classic.config import GRPOConfig
from classic.core.kl import kl_penalty
from classic.core.returns import discounted_returns
from classic.core.weights import loss_weights
from classic.networks import frozen_copy
from classic.optimiser import Adam


class GRPO(Algorithm[GRPOConfig]):
    horizon = None
    overridable = ("advantages", "policy_loss")

    def build(self) -> None:
        self.group_size = self.config.group_size
        self.actor = Actor(self.task, self.config.hidden).to(self.device)
        self.reference = frozen_copy(self.actor)
        self.optimiser = Adam(self.actor, max_grad_norm=self.config.max_grad_norm)
        self.set_policy(self.actor.body)

    def advantages(self, batch: Batch) -> Tensor:
        """→ [T, E]. Returns-to-go are compared among the members still running at each step."""
        rewards = batch.rewards * batch.real
        if self.config.return_to_go:
            returns = discounted_returns(rewards, batch.ended, self.config.gamma).masked_fill(~batch.real, torch.nan)
        else:
            returns = rewards.sum(0, keepdim=True)
        groups = returns.view(-1, self.group_size)
        advantages = self.overrides.group_advantages(groups, divide_by_std=self.config.divide_by_std)
        return advantages.reshape_as(returns).expand_as(rewards)

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        weights = loss_weights(batch.real.sum(0), config.loss_average, self.task.time_limit).expand_as(batch.real)
        observations, actions, advantages, weights = batch.transitions(
            batch.observations, batch.actions, self.advantages(batch), weights
        )
        with torch.no_grad():
            behaviour, anchor = self.actor(observations), self.reference(observations)
            old, reference, kl = behaviour.log_prob(actions), anchor.log_prob(actions), behaviour.kl(anchor)

        for _ in range(config.epochs):
            current = (distribution := self.actor(observations)).log_prob(actions)
            extras = loss_extras(distribution, current, old) | {"reference_logprobs": lambda: reference}
            losses = self.overrides.policy_losses(current - old, advantages, config.clip, config.clip, extras)
            loss = (losses + config.kl_coef * kl_penalty(current, old, reference)) @ weights
            grad_norm = self.optimiser.minimise(loss, self.lr)
        return {"loss": loss, "grad_norm": grad_norm, "kl": kl}
