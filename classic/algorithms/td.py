"""TD(0) (Sutton 1988): a semi-gradient step on ½ (r + γ V(x′) − V(x))², for a given policy."""

from pathlib import Path

import numpy as np
import torch

from classic.algorithms.base import Algorithm, Metrics
from classic.approximators import approximator
from classic.batch import Batch
from classic.config import TDConfig
from classic.core.returns import td_target
from classic.policy import Policy
from classic.runtime.errors import UserError


class TD(Algorithm[TDConfig]):
    improves_policy = False

    def build(self) -> None:
        if self.config.normalise_observations:
            raise UserError("td takes observations as they are. Leave out --normalise-observations.")
        given = self.config.policy and Policy.load(Path(self.config.policy), self.task)
        self.values = approximator(self.config, self.task, 1, self.device)
        if given and given.body.sizes[0] != self.task.observations.size:
            raise UserError("That policy was not trained on a table's states. Use --approximator linear or network.")
        self.set_policy(self.values.body, "uniform")
        self.learned, self.policy = self.policy, given or self.policy

    def act(self, features: np.ndarray) -> np.ndarray:
        if self.policy.rule == "uniform":
            return self.task.actions.uniform(len(features), self.random)
        return self.policy.greedy(features)

    def update(self, batch: Batch) -> Metrics:
        observations, _, rewards, next_observations, terminated = batch.experience()
        targets = td_target(rewards, self.values.forward(next_observations)[:, 0], terminated, self.config.gamma)
        only_output = torch.zeros_like(terminated, dtype=torch.long)
        return self.values.fit(observations, only_output, targets, self.annealed(self.values.lr))

    def export(self, folder: Path) -> None:
        self.policy.save(folder)
        self.learned.save(folder, "values")
