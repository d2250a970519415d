"""What the outer loop needs from an algorithm, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from classic.runtime.hooks import Extras
from classic.runtime.logging.stopwatch import Stopwatch

Metrics = Mapping[str, Any]
"""A step's metrics, as in metrics.jsonl."""
Callback = Callable[..., object]
"""Called with the metrics on the main process after each step. It may raise `StopTraining`.

It may also name `model`, `samples` and, in `rlhf`, `tokenizer` as parameters.
"""
Rows = Sequence[Mapping[str, Any]]


@dataclass
class Outcome:
    """What a step or an evaluation gave: metrics, and rows that show what lies behind them."""

    metrics: dict[str, Any]
    rows: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its summary.json."""

    path: Path
    """The run folder."""
    summary: dict[str, Any]
    """The held-out metrics `before` and `after`, the `verdict` and any `warnings`."""

    @property
    def model(self) -> Path:
        """The folder of the exported model."""
        return self.path / "model"

    @property
    def verdict(self) -> str:
        """The verdict as a sentence."""
        return str(self.summary["verdict"]["text"])


class Trainer(ABC):
    """Every process calls every method, except `verdict` and `export`."""

    step = 0
    last_step: int
    shown: tuple[str, ...]
    """The metrics that the progress display shows."""
    exports_best = False
    """Whether the run goes back to its best checkpoint for the export."""
    is_between_steps = True
    """Whether `state_dict` is that of a whole step. It is cleared for `train_step`, which may set it on failing."""
    evaluates_again_on_resume = False
    """Whether a resumed run measures the untrained model anew, for want of knowing that nothing has changed."""
    initial_warnings: Mapping[str, str] = {}
    """What is known to be wrong before training, by kind."""
    replaceable_inputs: Mapping[str, str] = {}
    """The fingerprints of inputs that may change on a resume, since `reassess` makes up for it."""
    setup: dict[str, Any]
    """What was worked out from the settings, the data and the hardware. A resumed run must match it."""

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    @abstractmethod
    def train_step(self) -> Outcome:
        """Train a little, and move `step` on."""

    @abstractmethod
    def evaluate(self) -> Outcome:
        """Measure the model on held-out data. No metrics means that there is none."""

    def evaluate_result(self) -> Outcome:
        """Measure the model that `export` writes."""
        return self.evaluate()

    @abstractmethod
    def merit(self, evaluation: Outcome) -> float:
        """What picks the best checkpoint. Higher is better."""

    def sensitivity(self, before: Rows) -> str:
        """How small a change the held-out rows can show, in a sentence."""
        return ""

    def reassess(self, before: Outcome, after: Outcome) -> Outcome:
        """The first evaluation, put on the same footing as the last."""
        return before

    @abstractmethod
    def verdict(self, before: Rows, after: Rows) -> dict[str, Any]:
        """What the rows of two evaluations show, and what to do next."""

    def callback_extras(self, cleanup: ExitStack) -> Extras:
        """What a callback may ask for. `cleanup` closes once the step's callbacks have returned."""
        return {}

    def warnings(self, recent: Sequence[Metrics]) -> dict[str, str]:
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
