"""What the outer loop needs from an algorithm, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Line = Mapping[str, Any]
"""A step's figures, as in metrics.jsonl."""


@dataclass
class Outcome:
    """What a step or an evaluation gave: figures, and rows that show what lies behind them."""

    figures: dict[str, Any]
    rows: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its summary.json."""

    path: Path
    summary: dict[str, Any]

    @property
    def model(self) -> Path:
        return self.path / "model"


class Trainer(ABC):
    """Every process calls every method, except `export`."""

    step = 0
    last_step: int
    shown: tuple[str, ...]
    """The figures that the progress display shows."""
    goal: str
    """The held-out figure that training should raise, or if it is `loss`, lower."""
    exports_best = False
    """Whether the run goes back to its best checkpoint for the export."""
    setup: dict[str, Any]
    """What was worked out from the settings, the data and the hardware. A resumed run must match it."""

    @abstractmethod
    def advance(self) -> Outcome:
        """Train a little, and move `step` on."""

    @abstractmethod
    def evaluate(self) -> Outcome:
        """Measure the model on held-out data. No figures means that there is none."""

    def evaluate_result(self) -> Outcome:
        """Measure the model that `export` writes."""
        return self.evaluate()

    def concerns(self, recent: Sequence[Line]) -> dict[str, str]:
        """What looks wrong in the last few steps, by kind, in plain words and with the setting to change."""
        return {}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that the next step depends on, apart from `step`."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def prepare_export(self) -> None:  # noqa: B027
        """Bring the model to the main process. The trainer is not used afterwards, except to export."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the trained model."""
