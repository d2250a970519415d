"""SARSA (Rummery and Niranjan 1994): the target is r + γ Q(x′, a′), with a′ the action taken next."""

import numpy as np

from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import NextActions, epsilon_greedy
from classic.approximators import approximator
from classic.batch import Batch
from classic.config import SarsaConfig
from classic.core.returns import td_target


class Sarsa(Algorithm[SarsaConfig]):
    serves = "discrete"

    def build(self) -> None:
        self.values = approximator(self.config, self.task, self.task.actions.size, self.device)
        self.next_actions = NextActions()
        self.set_policy(self.values.body)

    def choose(self, values: np.ndarray) -> np.ndarray:
        return epsilon_greedy(values, self.config.epsilon(self.progress), self.random)

    def act(self, features: np.ndarray) -> np.ndarray:
        return self.next_actions.keep(self.choose(self.policy.outputs(features)))

    def update(self, batch: Batch) -> Metrics:
        observations, actions, rewards, next_observations, terminated = batch.experience()
        next_values = self.values.forward(next_observations)
        next_actions = self.next_actions.promise(batch, self.choose(next_values.numpy(force=True)))
        taken = next_values.gather(1, next_actions[:, None])[:, 0]
        targets = td_target(rewards, taken, terminated, self.config.gamma)
        return self.values.fit(observations, actions, targets, self.annealed(self.values.lr))
