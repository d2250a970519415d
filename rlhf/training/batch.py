"""Sequences, with the tensors that a loss needs for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlhf.types import Continuation, Trajectory, Unit


@dataclass
class Batch:
    """B rows with N scored tokens between them, and no padding. `batch[name]` is a tensor of either kind.

    A row is a trajectory or an example. Its tokens lie end to end, turn after turn, and row follows row.
    """

    rows: Sequence[Unit]
    """Each row's sequences."""
    per_row: dict[str, Tensor] = field(default_factory=dict)
    """Tensors of shape [B, ...], by name."""
    per_token: dict[str, Tensor] = field(default_factory=dict)
    """Tensors of shape [N, ...], by name."""
    device: torch.device | None = None
    """Where the tensors are. The engine moves each micro-batch to the network's device."""

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], **per_row: Tensor) -> "Batch":
        """A row per trajectory, with `finished` per row and `sampler_logprobs` per token."""
        per_row["finished"] = torch.tensor([each.finished for each in trajectories], dtype=torch.bool)
        logprobs = [logprob for each in trajectories for turn in each.turns for logprob in turn.logprobs]
        return cls([[*each.turns] for each in trajectories], per_row, {"sampler_logprobs": torch.tensor(logprobs)})

    @cached_property
    def sequences(self) -> list[Continuation]:
        """All the rows' sequences, which is what a network's `logprobs` takes."""
        return [sequence for row in self.rows for sequence in row]

    @cached_property
    def lengths(self) -> Tensor:
        """The number of scored tokens in each row. → [B]."""
        return torch.tensor(np.diff(self._offsets), device=self.device)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Tensor:
        return self.per_token[name] if name in self.per_token else self.per_row[name]

    def repeated_per_token(self, per_row: Tensor) -> Tensor:
        """Repeat each row's value for each of its tokens. [B] → [N]."""
        return per_row.repeat_interleave(self.lengths, output_size=int(self._offsets[-1]))

    def select(self, rows: slice | Tensor, device: torch.device | None = None) -> "Batch":
        """The rows in a slice, at some indices or where a mask is true, with their tensors on `device`."""
        indices = torch.arange(len(self))[rows].tolist()
        ranges = [np.arange(self._offsets[index], self._offsets[index + 1]) for index in indices]
        kept, tokens = (
            [self.rows[index] for index in indices],
            torch.from_numpy(np.concatenate([self._offsets[:0], *ranges])),
        )
        per_row = {name: tensor[rows].to(device) for name, tensor in self.per_row.items()}
        per_token = {name: tensor[tokens].to(device) for name, tensor in self.per_token.items()}
        return Batch(kept, per_row, per_token, device)

    def split(self, count: int) -> list["Batch"]:
        """Up to `count` consecutive parts with about as many rows each. An empty batch gives one empty part.

        Episodes are sorted within each part, so that those which began alike meet in a micro-batch and share the work.
        """
        parts = [part.tolist() for part in np.array_split(np.arange(len(self)), min(count, max(len(self), 1)))]
        if any(len(row) > 1 for row in self.rows):
            parts = [sorted(part, key=lambda index: self.rows[index][-1].prompt) for part in parts]
        return [self.select(torch.tensor(part, dtype=torch.long)) for part in parts]

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([0, *(sum(len(sequence.tokens) for sequence in row) for row in self.rows)])
