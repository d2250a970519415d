"""The replay buffer."""

from typing import Any

import numpy as np
import torch

from classic.batch import Batch
from classic.envs.task import Task
from classic.envs.vector import Step
from classic.runtime.errors import UserError


class Replay:
    """The newest transitions, a row each in one matrix, so that a batch is a single gather."""

    def __init__(self, capacity: int, task: Task, device: torch.device) -> None:
        self.device, self.continuous = device, task.actions.continuous
        action_width = task.actions.size if self.continuous else 1
        self.widths = [task.observations.size, action_width, 1, task.observations.size, 1]
        try:
            self.rows = np.empty((capacity, sum(self.widths)), np.float32)
        except MemoryError as error:
            raise UserError(f"Replay does not fit in memory ({error}). Lower --replay-size.") from None
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, step: Step) -> None:
        actions = step.actions.reshape(len(step.real), -1)
        parts = (
            step.observations,
            actions,
            step.rewards[:, None],
            step.next_observations,
            step.terminated[:, None],
        )
        for row, real in zip(np.concatenate(parts, 1), step.real, strict=True):
            if real:
                self.rows[self.added % len(self.rows)] = row
                self.added += 1

    def sample(self, count: int, random: np.random.Generator) -> Batch:
        return self._batch(self.rows.take((random.random(count) * len(self)).astype(int), 0))

    def everything(self) -> Batch:
        return self._batch(self.rows[: len(self)])

    def _batch(self, rows: np.ndarray) -> Batch:
        columns = torch.from_numpy(rows).to(self.device).split_with_sizes(self.widths, 1)
        observations, actions, rewards, next_observations, terminated = columns
        actions = actions if self.continuous else actions.squeeze(1).long()
        terminated = terminated.squeeze(1).bool()
        # Drawn apart from their episodes, transitions have no time limit left to speak of.
        real = torch.ones_like(terminated)
        return Batch(observations, actions, rewards.squeeze(1), next_observations, terminated, terminated, real)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": torch.from_numpy(self.rows[: len(self)]), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows[: len(state["rows"])] = state["rows"].numpy()
        self.added = state["added"]
