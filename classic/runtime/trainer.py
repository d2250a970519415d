"""What the outer loop needs from an algorithm, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from classic.runtime.stopwatch import Stopwatch
from classic.runtime.verdict import Comparison

Line = Mapping[str, Any]
"""A step's figures, as in metrics.jsonl."""
Callback = Callable[[Line], object]
"""Called on the main process after each step. It may raise `StopTraining`."""
Rows = Sequence[Mapping[str, Any]]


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

    @property
    def verdict(self) -> str:
        return str(self.summary["verdict"]["text"])


class Trainer(ABC):
    """Every process calls every method, except `compare` and `export`."""

    step = 0
    last_step: int
    shown: tuple[str, ...]
    """The figures that the progress display shows."""
    goals: tuple[str, ...]
    """Training should raise the first of these held-out figures that is measured, or if it is `loss`, lower it."""
    exports_best = False
    """Whether the run goes back to its best checkpoint for the export."""
    caveat = ""
    """What keeps the held-out figures from being a fair test, if anything does."""
    setup: dict[str, Any]
    """What was worked out from the settings, the data and the hardware. A resumed run must match it."""

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    @abstractmethod
    def advance(self) -> Outcome:
        """Train a little, and move `step` on."""

    @abstractmethod
    def evaluate(self) -> Outcome:
        """Measure the model on held-out data. No figures means that there is none."""

    def evaluate_result(self) -> Outcome:
        """Measure the model that `export` writes."""
        return self.evaluate()

    @abstractmethod
    def compare(self, before: Rows, after: Rows) -> list[Comparison]:
        """What the rows of two evaluations show, with the figure that decides the verdict first."""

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
