"""Checkpoints: one file each, whole or absent, holding tensors and plain values only."""

from pathlib import Path
from typing import Any

import torch

from classic.runtime.config import FORMAT_VERSION
from classic.runtime.errors import RunStopped, UserError, first_line
from classic.runtime.files import replacing

KEPT = 2


def save_checkpoint(run: Path, step: int, state: dict[str, Any]) -> None:
    path = run / "checkpoints" / f"step-{step:09d}.pt"
    try:
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise RunStopped(
            f"Could not write {path}: {first_line(error.__context__ or error)}. Earlier checkpoints are "
            "intact: make room, then add --resume."
        ) from error
    for old in _checkpoints(run)[:-KEPT]:
        old.unlink()


def load_last_checkpoint(run: Path) -> dict[str, Any] | None:
    if not (paths := _checkpoints(run)):
        return None
    try:
        return torch.load(paths[-1], map_location="cpu", weights_only=True)
    except Exception as error:
        raise UserError(
            f"Cannot read {paths[-1]}: {first_line(error)} Move it away to resume from the one before."
        ) from error


def _checkpoints(run: Path) -> list[Path]:
    return sorted(run.glob("checkpoints/step-*.pt"))
