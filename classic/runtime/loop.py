"""The life of a run, for every trainer in both packages: evaluate, step, log, save, export."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from classic.runtime.checkpoints import Checkpoints
from classic.runtime.config import RunConfig
from classic.runtime.errors import RunStopped, StopTraining, UserError
from classic.runtime.files import plain, read_lines
from classic.runtime.folder import RunFolder, claim, lasting_settings, recorded_settings
from classic.runtime.progress import progress_display
from classic.runtime.ranks import Ranks
from classic.runtime.report.findings import findings
from classic.runtime.signals import deferred_signals
from classic.runtime.terminal import describe, say
from classic.runtime.trackers import check_installed, tracking
from classic.runtime.trainer import Callback, Line, Outcome, Run, Trainer
from classic.runtime.verdict import verdict

SECONDS_BETWEEN_CHECKPOINTS = 600
SECONDS_BETWEEN_REPORTS = 30
STEPS_WATCHED = 5


def train(
    command: str,
    config: RunConfig,
    build: Callable[[], Trainer],
    callbacks: Sequence[Callback] = (),
    ranks: Ranks | None = None,
) -> Run:
    """Run the trainer that `build` makes. It is called once the folder is known to be free."""
    ranks = ranks or Ranks()
    started = time.perf_counter()
    check_installed(config.log_with)
    with ExitStack() as stack:
        folder = stack.enter_context(claim(command, config)) if ranks.is_main else None
        path = ranks.gather(folder.path if folder else Path())[0]
        loop = _Loop(build(), config, path, folder, ranks, started)
        loop.start()
        trackers = config.log_with if ranks.is_main else ()
        with tracking(trackers, path, recorded_settings(config), loop.trainer.step) as send:
            if not loop.trainer.step:
                send(_held_out(0, loop.history.before))
            try:
                loop.take_steps([send, *callbacks] if ranks.is_main else [])
            except RunStopped:
                loop.report()
                raise
            run = loop.finish()
            send(_held_out(loop.trainer.step, run.summary["after"]))
        return run


def _held_out(step: int, figures: Line) -> Line:
    return {"step": step} | {f"held_out/{name}": value for name, value in figures.items()}


def announce(path: Path, summary: Mapping[str, Any]) -> None:
    """A run's last words."""
    for finding in findings(summary, list(read_lines(path / "metrics.jsonl"))):
        say(f"{finding.name}: {finding.text}")
    say(f"Saved the run to {path}. Its report is {path / 'report.html'}")
    say(f"Verdict. {summary['verdict']['text']}")


def times_passed(interval: int, previous: int, step: int) -> int:
    """How many multiples of `interval` lie after `previous`, up to and including `step`."""
    return step // interval - previous // interval


@dataclass
class _History:
    """What the loop itself carries from step to step, and so keeps in a checkpoint."""

    before: dict[str, Any] = field(default_factory=dict)
    recent: list[Line] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)
    best_step: int | None = None
    best_merit: float = -math.inf


@dataclass
class _Loop:
    trainer: Trainer
    config: RunConfig
    path: Path
    folder: RunFolder | None  # only the main process writes
    ranks: Ranks
    started: float
    history: _History = field(default_factory=_History)
    report_due: float = 0.0

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def start(self) -> None:
        self.trainer.stopwatch.seconds["start-up"] += time.perf_counter() - self.started
        self.ranks.check_alike(lasting_settings(self.config) | self.trainer.setup | {"steps": self.trainer.last_step})
        checkpoint = self.checkpoints.load_last() if self.config.resume else None
        if len(set(self.ranks.gather(checkpoint and (checkpoint["step"], checkpoint["seconds"])))) > 1:
            raise UserError(f"To resume, every machine needs the first one's {self.checkpoints.folder}.")
        if checkpoint:
            self.restore(checkpoint)
        elif self.config.resume and (self.path / "summary.json").exists():
            raise UserError(f"The run in {self.path} has finished, and has no checkpoint to go on from.")
        if self.folder:
            self.folder.begin(self.trainer.setup, checkpoint["log_sizes"] if checkpoint else {})
        if self.trainer.exports_best:
            self.ranks.gather(None)  # wait for the folder to be written
            if not all(self.ranks.gather((self.path / "config.json").exists())):
                raise UserError(f"For --export-best, every machine needs the first one's {self.path}.")
        if not checkpoint:
            self.history.before = self.record("before", self.evaluation(self.trainer.evaluate))

    def restore(self, checkpoint: dict[str, Any]) -> None:
        trainer, step = self.trainer, checkpoint["step"]
        for name, value in trainer.setup.items():
            if (was := checkpoint["setup"].get(name, value)) != value:
                raise UserError(f"Cannot resume {self.path}: its {name} was {was} and is now {value}.")
        if trainer.last_step < min(step, checkpoint["last_step"]):
            raise UserError(f"{self.path} has taken {step} steps, more than --steps {trainer.last_step}.")
        trainer.load_state_dict(checkpoint["trainer"])
        trainer.step = step
        self.history = _History(
            **{each.name: checkpoint[each.name] for each in fields(_History) if each.name in checkpoint}
        )
        self.started -= checkpoint["seconds"]
        for phase, seconds in checkpoint.get("timing", {}).items():
            trainer.stopwatch.seconds[phase] += seconds
        say(f"Resuming from step {step}.")

    def take_steps(self, callbacks: Sequence[Callback]) -> None:
        trainer, config = self.trainer, self.config
        saved_at = time.monotonic()
        display = progress_display(trainer.step, trainer.last_step, visible=self.ranks.is_main)
        with deferred_signals() as signals, display as show:
            while trainer.step < trainer.last_step:
                previous = trainer.step
                line = self.take_step()
                show(trainer.step, {name: line.get(name) for name in trainer.shown})
                self.watch(line)

                if config.save_every:
                    due = times_passed(config.save_every, previous, trainer.step) > 0
                else:
                    due = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
                # While updates are being skipped, a save would only push out a checkpoint from before the trouble.
                due &= math.isfinite(line.get("grad_norm") or 0)
                due |= self.history.best_step == trainer.step
                votes = self.ranks.gather((due, self.is_called_off(callbacks, line), max(signals, default=0)))
                due, called_off, stop_signal = map(max, zip(*votes, strict=True))
                if due or called_off or stop_signal or trainer.step >= trainer.last_step:
                    with trainer.stopwatch("saving"):
                        self.save()
                    saved_at = time.monotonic()
                if time.monotonic() > self.report_due:
                    self.report()
                if stop_signal:
                    advice = f"Add --out {self.path} --resume to the same command to continue."
                    raise RunStopped(f"Saved step {trainer.step}. {advice}", 128 + stop_signal)
                if called_off:
                    return

    def is_called_off(self, callbacks: Sequence[Callback], line: Line) -> bool:
        called_off = False
        for callback in callbacks:
            try:
                callback(dict(line))
            except StopTraining:
                called_off = True
        return called_off

    def evaluation(self, evaluate: Callable[[], Outcome]) -> Outcome:
        with self.trainer.stopwatch("evaluation", whole=True):
            return evaluate()

    def report(self) -> None:
        began = time.monotonic()
        if self.folder:
            so_far = {"before": self.history.before, "warnings": list(self.history.warnings.values())}
            self.folder.write_report(so_far | {"timing": self.trainer.stopwatch.seconds})
        # A long log takes longer to draw, and must not slow the run.
        self.report_due = began + max(SECONDS_BETWEEN_REPORTS, 200 * (time.monotonic() - began))

    def take_step(self) -> Line:
        trainer, previous, began = self.trainer, self.trainer.step, time.perf_counter()
        with trainer.stopwatch("updates"):
            outcome = trainer.advance()
        line = {"step": trainer.step, "seconds": time.perf_counter() - began, **outcome.figures}
        if self.config.eval_every and times_passed(self.config.eval_every, previous, trainer.step):
            held_out = self.evaluation(trainer.evaluate).figures
            line |= {f"eval_{name}": value for name, value in held_out.items()}
            if (merit := self.merit(held_out)) > self.history.best_merit:
                self.history.best_step, self.history.best_merit = trainer.step, float(merit)
        if self.folder:
            self.folder.append("samples.jsonl", ({"step": trainer.step, **row} for row in outcome.rows))
            self.folder.append("metrics.jsonl", [line])
        return line

    def merit(self, held_out: Line) -> float:
        goal = next((name for name in self.trainer.goals if name in held_out), "")
        if (value := held_out.get(goal)) is None:
            return -math.inf
        return -value if goal == "loss" else value

    def watch(self, line: Line) -> None:
        """Say each kind of concern once. A run too short to fill the window is judged at its end."""
        history = self.history
        history.recent = [*history.recent, plain(line)][-STEPS_WATCHED:]
        if len(history.recent) == STEPS_WATCHED or self.trainer.step >= self.trainer.last_step:
            for kind, concern in self.trainer.concerns(history.recent).items():
                if kind not in history.warnings:
                    history.warnings[kind] = f"At step {self.trainer.step}: {concern}"
                    say(f"Warning: {concern}")

    def save(self) -> None:
        state = {
            "step": self.trainer.step,
            "last_step": self.trainer.last_step,
            "setup": self.trainer.setup,
            "seconds": time.perf_counter() - self.started,
            "timing": dict(self.trainer.stopwatch.seconds),
            "trainer": self.trainer.state_dict(),
            **asdict(self.history),
        }
        if self.folder:
            self.checkpoints.save(
                self.trainer.step, state | {"log_sizes": self.folder.sync_logs()}, self.history.best_step
            )

    def finish(self) -> Run:
        trainer, history = self.trainer, self.history
        after = self.evaluation(trainer.evaluate_result)
        if trainer.exports_best and history.best_step and history.best_merit > self.merit(after.figures):
            trainer.load_state_dict(self.checkpoints.load(history.best_step)["trainer"])
            after = self.evaluation(trainer.evaluate_result)
            after.figures["policy_step"] = history.best_step
        self.record("after", after)
        summary: dict[str, Any] = {
            "steps": trainer.step,
            "world_size": self.ranks.size,
            "before": history.before,
            "after": after.figures,
            "best_step": history.best_step,
            "warnings": list(history.warnings.values()),
        }
        trainer.prepare_export()
        if self.folder:
            before = self.folder.read_evaluation("before")
            comparisons = trainer.compare(before, after.rows) if before and after.rows else []
            summary["verdict"] = verdict(comparisons, trainer.caveat)
            with trainer.stopwatch("saving"):
                self.folder.write_model(trainer.export, summary)
            summary["seconds"] = time.perf_counter() - self.started
            self.folder.write_summary(summary)
            self.report()
            announce(self.path, summary)
        return Run(self.path, self.ranks.gather(summary)[0])

    def record(self, moment: str, evaluation: Outcome) -> dict[str, Any]:
        if evaluation.figures:
            say(f"Held out, {moment}: {describe(evaluation.figures)}")
        if self.folder and evaluation.rows:
            self.folder.write_evaluation(moment, evaluation.rows)
        return plain(evaluation.figures)
