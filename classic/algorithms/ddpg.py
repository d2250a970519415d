"""DDPG (Lillicrap et al. 2016): the critic's target is r + γ Q(x′, π(x′)), and the actor climbs Q(x, π(x))."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from classic.algorithms.base import Algorithm, Metrics
from classic.batch import Batch
from classic.core.returns import td_target
from classic.critics import Critics
from classic.networks import MLP, flatten_weights, frozen_copy, tanh_slope
from classic.optimiser import Adam
from classic.runtime.kernels.private import flatten


class DDPG(Algorithm[Any]):
    serves = "continuous"
    critic_count = 1

    def build(self) -> None:
        config, task = self.config, self.task
        self.actor = MLP([task.observations.size, *config.hidden, task.actions.size], "relu").to(self.device)
        self.target_actor = frozen_copy(self.actor)
        self.flat_target = flatten_weights(self.target_actor)
        self.optimiser = Adam(self.actor, max_grad_norm=config.max_grad_norm)
        self.critics = Critics(self.critic_count, task, config.hidden, self.device, config.max_grad_norm)
        self.set_policy(self.actor, "tanh")

    def act(self, features: np.ndarray) -> np.ndarray:
        actions = self.policy.greedy(features)
        return (actions + self.config.noise * self.random.standard_normal(actions.shape, np.float32)).clip(-1, 1)

    def target_actions(self, next_observations: Tensor) -> Tensor:
        return self.target_actor(next_observations).tanh()

    def update(self, batch: Batch) -> Metrics:
        return self.update_critics(batch) | self.update_actor(batch)

    @torch.inference_mode()
    def update_critics(self, batch: Batch) -> Metrics:
        next_values = self.critics.target_value(batch.next_observations, self.target_actions(batch.next_observations))
        targets = td_target(batch.rewards, next_values, batch.terminated, self.config.gamma)
        return self.critics.fit(batch.observations, batch.actions, targets, self.lr)

    @torch.inference_mode()
    def update_actor(self, batch: Batch) -> Metrics:
        """The deterministic policy gradient is the mean of ∂Q/∂a · ∂π/∂θ."""
        *activations, outputs = self.actor.activations(batch.observations)
        actions = outputs.tanh()
        values, slopes = self.critics.values_and_slopes(batch.observations, actions, first_only=True)
        for_outputs = tanh_slope(slopes, actions).div_(-len(actions))
        self.optimiser.step(flatten(self.actor.weight_gradients(activations, for_outputs)), self.lr)
        self.critics.move_targets(self.config.tau)
        self.flat_target.lerp_(self.optimiser.flat, self.config.tau)
        return {"value": values}
