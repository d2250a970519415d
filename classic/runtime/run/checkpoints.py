"""Checkpoints: one file each, whole or absent, holding tensors and plain values only."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from classic.runtime.config import FORMAT_VERSION, check_format
from classic.runtime.errors import Diverged, UserError
from classic.runtime.logging.terminal import say
from classic.runtime.system.files import replacing
from classic.runtime.system.guards import is_finite

KEPT = 2


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def save(self, step: int, state: dict[str, Any], best_step: int | None) -> None:
        """Write one, and only then delete all but the last few and the best."""
        if not is_finite(state):
            raise Diverged(f"The weights are not finite after step {step}. Start again with a lower --lr.")
        for abandoned in self.folder.glob(".*.partial"):  # by a process that was killed
            abandoned.unlink()
        with replacing(self.path(step)) as scratch, scratch.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        so_far = [each for each in self.steps() if each <= step]
        for old in set(so_far[:-KEPT]) - {best_step}:
            self.path(old).unlink()

    def load(self, step: int) -> dict[str, Any]:
        try:
            # Mapped, so that processes share one copy. `weights_only` refuses anything that would run code.
            state = dict(torch.load(self.path(step), map_location="cpu", weights_only=True, mmap=True))
        except Exception as error:  # zip, pickle and torch each raise their own kinds
            raise Unreadable(f"{self.path(step)} is missing or damaged, or holds more than tensors.") from error
        check_format(state, self.path(step))
        return state

    def load_last(self) -> dict[str, Any] | None:
        """The newest that is whole. If there are some and none is, that is an error, and not a fresh start."""
        steps = self.steps()
        while steps:
            try:
                return self.load(steps.pop())
            except Unreadable as error:
                if not steps:
                    raise
                say(f"{error} Using the one before.")
        return None

    def steps(self) -> list[int]:
        return sorted(int(path.stem[5:]) for path in self.folder.glob(f"step-{'[0-9]' * 9}.pt"))

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.pt"


class Unreadable(UserError):
    """A checkpoint that cannot be loaded."""
