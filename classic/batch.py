"""Transitions as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from classic.envs.vector import Step


class Batch(NamedTuple):
    """The fields of `Step`: [T, E, ...] from a rollout of E environments, or [N, ...] from replay."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    terminated: Tensor
    ended: Tensor
    real: Tensor

    @classmethod
    def of(cls, steps: Sequence[Step], device: torch.device) -> "Batch":
        columns = zip(zip(*steps, strict=True), _DTYPES, strict=True)
        tensors = [torch.from_numpy(np.array(column, dtype)) for column, dtype in columns]
        return cls(*(tensors if device.type == "cpu" else (each.to(device) for each in tensors)))

    def transitions(self, *tensors: Tensor) -> list[Tensor]:
        """The rows of each [T, E, ...] tensor that are real transitions. → [N, ...]."""
        if self.real.all():
            return [each.flatten(0, 1) for each in tensors]
        rows = self.real.flatten().nonzero()[:, 0]
        return [each.flatten(0, 1).index_select(0, rows) for each in tensors]

    def experience(self) -> list[Tensor]:
        """x, a, r, x′ and terminated, for the real transitions."""
        return self.transitions(self.observations, self.actions, self.rewards, self.next_observations, self.terminated)


_DTYPES = (None, None, np.float32, None, bool, bool, bool)
