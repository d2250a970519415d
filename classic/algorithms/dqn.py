"""DQN (Mnih et al. 2015): Q-learning from replay, with targets from a copy that changes only now and then."""

import numpy as np
import torch
from torch import Tensor

from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import epsilon_greedy
from classic.batch import Batch
from classic.config import DQNConfig
from classic.core.returns import td_target
from classic.core.value import value_loss, value_slope
from classic.networks import MLP, flatten_weights, frozen_copy
from classic.optimiser import Adam
from classic.runtime.kernels.private import flatten
from classic.runtime.run.loop import times_passed


class DQN(Algorithm[DQNConfig]):
    serves = "discrete"

    def build(self) -> None:
        sizes = [self.task.observations.size, *self.config.hidden, self.task.actions.size]
        self.online = MLP(sizes, "relu").to(self.device)
        self.target = frozen_copy(self.online)
        self.flat_target = flatten_weights(self.target)
        self.optimiser = Adam(self.online, max_grad_norm=self.config.max_grad_norm)
        self.set_policy(self.online)

    def act(self, features: np.ndarray) -> np.ndarray:
        return epsilon_greedy(self.policy.outputs(features), self.config.epsilon(self.progress), self.random)

    def after_steps(self, previous: int, step: int) -> None:
        if times_passed(self.config.sync_every, previous, step):
            self.sync_target()

    def sync_target(self) -> None:
        self.flat_target.copy_(self.optimiser.flat)

    def next_values(self, next_observations: Tensor) -> Tensor:
        return self.target(next_observations).amax(1)

    @torch.inference_mode()
    def update(self, batch: Batch) -> Metrics:
        next_values = self.next_values(batch.next_observations)
        targets = td_target(batch.rewards, next_values, batch.terminated, self.config.gamma)
        *activations, outputs = self.online.activations(batch.observations)
        taken, targets = batch.actions.unsqueeze(1), targets.unsqueeze(1)
        values = outputs.gather(1, taken)
        # Only the action that was taken has an error to pass back.
        for_outputs = torch.zeros_like(outputs).scatter_(1, taken, value_slope(values, targets).div_(len(values)))
        norm = self.optimiser.step(flatten(self.online.weight_gradients(activations, for_outputs)), self.lr)
        return {"loss": value_loss(values, targets), "grad_norm": norm, "value": values}
