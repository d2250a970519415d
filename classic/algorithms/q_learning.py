"""Q-learning (Watkins 1989): the target is r + γ maxₐ Q(x′, a).

The maximum of noisy estimates is too high on average. Double Q-learning (van Hasselt 2010) removes that
bias: each transition trains one of two estimates, which picks a′, while the other values it.
"""

import numpy as np

from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import epsilon_greedy
from classic.approximators import approximator
from classic.batch import Batch
from classic.config import QLearningConfig
from classic.core.returns import td_target


class QLearning(Algorithm[QLearningConfig]):
    serves = "discrete"

    def build(self) -> None:
        self.first = approximator(self.config, self.task, self.task.actions.size, self.device)
        self.second = self.first
        if self.config.double:
            self.second = approximator(self.config, self.task, self.task.actions.size, self.device)
        self.set_policy(self.first.body)

    def act(self, features: np.ndarray) -> np.ndarray:
        values = self.policy.outputs(features)
        if self.config.double:
            values = values + self.second.body.infer(self.policy.normalised(features))
        return epsilon_greedy(values, self.config.epsilon(self.progress), self.random)

    def update(self, batch: Batch) -> Metrics:
        observations, actions, rewards, next_observations, terminated = batch.experience()
        optimizer, judge = self.first, self.second
        if self.config.double and self.random.random() < 0.5:
            optimizer, judge = judge, optimizer
        own_values = optimizer.forward(next_observations)
        judged = own_values if judge is optimizer else judge.forward(next_observations)
        next_values = judged.gather(1, own_values.argmax(1, keepdim=True))[:, 0]
        targets = td_target(rewards, next_values, terminated, self.config.gamma)
        return optimizer.fit(observations, actions, targets, self.annealed(optimizer.lr))
