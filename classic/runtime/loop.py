"""The life of a run, for every trainer in both packages: evaluate, step, log, save, export."""

import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from classic.runtime.checkpoints import load_last_checkpoint, save_checkpoint
from classic.runtime.config import RunConfig
from classic.runtime.errors import RunStopped, UserError
from classic.runtime.files import replacing, to_json, write_json
from classic.runtime.folder import RunFolder, claim
from classic.runtime.progress import progress_display
from classic.runtime.ranks import Ranks
from classic.runtime.terminal import describe, say

SECONDS_BETWEEN_CHECKPOINTS = 600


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
    """What the loop needs from an algorithm."""

    step = 0
    last_step: int
    shown: tuple[str, ...]
    """The figures that the progress display shows."""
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

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that the next step depends on, apart from `step`."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the trained model. The trainer is not used afterwards."""


def train(command: str, config: RunConfig, build: Callable[[], Trainer], ranks: Ranks | None = None) -> Run:
    """Run the trainer that `build` makes. It is called once the folder is known to be free."""
    ranks = ranks or Ranks()
    started = time.perf_counter()
    with ExitStack() as stack:
        folder = stack.enter_context(claim(command, config)) if ranks.is_main else None
        path = ranks.gather(folder.path if folder else Path())[0]
        return _Loop(build(), config, path, folder, ranks, started).run()


@dataclass
class _Loop:
    trainer: Trainer
    config: RunConfig
    path: Path
    folder: RunFolder | None  # only the main process writes
    ranks: Ranks
    started: float
    before: dict[str, Any] = field(default_factory=dict)

    def run(self) -> Run:
        self.start()
        self.take_steps()
        after = self.record("after", self.trainer.evaluate_result())
        if self.folder:
            with replacing(self.path / "model") as scratch:
                self.trainer.export(scratch)
        summary = {
            "steps": self.trainer.step,
            "seconds": time.perf_counter() - self.started,
            "world_size": self.ranks.size,
            "before": self.before,
            "after": after,
        }
        if self.folder:
            write_json(self.path / "summary.json", summary)
        say(f"Saved the run to {self.path}")
        return Run(self.path, self.ranks.gather(summary)[0])

    def start(self) -> None:
        checkpoint = load_last_checkpoint(self.path) if self.config.resume else None
        if len(set(self.ranks.gather(checkpoint and checkpoint["step"]))) > 1:
            raise UserError(f"To resume, every machine needs the same checkpoints in {self.path}.")
        if checkpoint:
            self.restore(checkpoint)
        elif self.config.resume and (self.path / "summary.json").exists():
            raise UserError(f"The run in {self.path} has finished, and has no checkpoint to go on from.")
        if self.folder:
            (self.path / "summary.json").unlink(missing_ok=True)  # it marks a finished run
            self.folder.write_config(self.trainer.setup)
            self.folder.rewind_logs(checkpoint["log_sizes"] if checkpoint else {})
        if not checkpoint:
            self.before = self.record("before", self.trainer.evaluate())

    def restore(self, checkpoint: dict[str, Any]) -> None:
        trainer, step = self.trainer, checkpoint["step"]
        for name, value in trainer.setup.items():
            if (was := checkpoint["setup"].get(name, value)) != value:
                raise UserError(f"Cannot resume {self.path}: its {name} was {was} and is now {value}.")
        if trainer.last_step < min(step, checkpoint["last_step"]):
            raise UserError(f"{self.path} has taken {step} steps, more than --steps {trainer.last_step}.")
        trainer.load_state_dict(checkpoint["trainer"])
        trainer.step = step
        self.before = checkpoint["before"]
        self.started -= checkpoint["seconds"]
        say(f"Resuming from step {step}.")

    def take_steps(self) -> None:
        trainer, config = self.trainer, self.config
        saved_at = time.monotonic()
        display = progress_display(trainer.step, trainer.last_step, visible=self.ranks.is_main)
        with _deferred_signals() as signals, display as show:
            while trainer.step < trainer.last_step:
                previous = trainer.step
                figures = self.take_step()
                show(trainer.step, {name: figures.get(name) for name in trainer.shown})

                if config.save_every:
                    due = times_passed(config.save_every, previous, trainer.step) > 0
                else:
                    due = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
                votes = self.ranks.gather((due, max(signals, default=0)))
                due, stop_signal = map(max, zip(*votes, strict=True))
                if due or stop_signal or trainer.step >= trainer.last_step:
                    self.save()
                    saved_at = time.monotonic()
                if stop_signal:
                    advice = f"Add --out {self.path} --resume to the same command to continue."
                    raise RunStopped(f"Saved step {trainer.step}. {advice}", 128 + stop_signal)

    def take_step(self) -> dict[str, Any]:
        trainer, previous, began = self.trainer, self.trainer.step, time.perf_counter()
        outcome = trainer.advance()
        figures = {"step": trainer.step, "seconds": time.perf_counter() - began, **outcome.figures}
        if self.config.eval_every and times_passed(self.config.eval_every, previous, trainer.step):
            figures |= {f"eval_{name}": value for name, value in trainer.evaluate().figures.items()}
        if self.folder:
            self.folder.append("samples.jsonl", ({"step": trainer.step, **row} for row in outcome.rows))
            self.folder.append("metrics.jsonl", [figures])
        return figures

    def save(self) -> None:
        state = {
            "step": self.trainer.step,
            "last_step": self.trainer.last_step,
            "setup": self.trainer.setup,
            "before": self.before,
            "seconds": time.perf_counter() - self.started,
            "trainer": self.trainer.state_dict(),
        }
        if self.folder:
            save_checkpoint(self.path, self.trainer.step, state | {"log_sizes": self.folder.log_sizes()})

    def record(self, moment: str, evaluation: Outcome) -> dict[str, Any]:
        if evaluation.figures:
            say(f"Held out, {moment}: {describe(evaluation.figures)}")
        if self.folder and evaluation.rows:
            (self.path / "evaluation").mkdir(exist_ok=True)
            with replacing(self.path / "evaluation" / f"{moment}.jsonl") as scratch:
                scratch.write_text("".join(to_json(row) + "\n" for row in evaluation.rows))
        return evaluation.figures


def times_passed(interval: int, previous: int, step: int) -> int:
    """How many multiples of `interval` lie after `previous`, up to and including `step`."""
    return step // interval - previous // interval


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the step ends and is saved. A later Ctrl-C stops at once."""
    received: list[int] = []
    first_at = 0.0

    def note(number: int, _frame: object) -> None:
        nonlocal first_at
        # Launchers pass on the signal that the terminal has just sent, which is not a second request.
        if received and number == signal.SIGINT and time.monotonic() - first_at > 1:
            raise KeyboardInterrupt
        first_at = first_at or time.monotonic()
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
