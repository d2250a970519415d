"""The life of a run, for every trainer in both packages: evaluate, step, log, save, export."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from classic.runtime.config import RunConfig
from classic.runtime.errors import Diverged, RunStopped, StopTraining, UserError
from classic.runtime.hooks import call_with
from classic.runtime.logging.progress import progress_display
from classic.runtime.logging.terminal import describe, keeping_notes, say
from classic.runtime.logging.trackers import check_installed, tracking
from classic.runtime.report.diagnostics import diagnostics
from classic.runtime.run.checkpoints import Checkpoints
from classic.runtime.run.folder import RunFolder, claim
from classic.runtime.run.resuming import check_same_setup, lasting_settings, lasting_setup, recorded_settings
from classic.runtime.run.trainer import Callback, Metrics, Outcome, Rows, Run, Trainer
from classic.runtime.system.files import plain, read_lines
from classic.runtime.system.ranks import Ranks
from classic.runtime.system.signals import deferred_signals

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
        with keeping_notes() as notes:
            loop = _Loop(build(), config, path, folder, ranks, started, notes)
        loop.start()
        trackers = config.log_with if ranks.is_main else ()
        with tracking(trackers, path, recorded_settings(config), loop.trainer.step) as send:
            if not loop.trainer.step:
                send(_held_out(0, loop.history.before))
            try:
                loop.take_steps([send, *callbacks] if ranks.is_main else [])
            except (RunStopped, UserError):
                loop.report()
                raise
            run = loop.finish()
            send(_held_out(loop.trainer.step, run.summary["after"]))
        return run


def _held_out(step: int, metrics: Metrics) -> Metrics:
    return {"step": step} | {f"held_out/{name}": value for name, value in metrics.items()}


def _say_held_out(moment: str, evaluation: Outcome) -> None:
    if metrics := {name: each for name, each in evaluation.metrics.items() if not name.endswith(("_low", "_high"))}:
        say(f"Held out, {moment}: {describe(metrics)}")


def announce(path: Path, summary: Mapping[str, Any]) -> None:
    """Print the diagnostics, the paths of the run and its report, and the verdict."""
    for diagnostic in diagnostics(summary, list(read_lines(path / "metrics.jsonl"))):
        say(f"{diagnostic.name}: {diagnostic.text}")
    say(f"Saved the run to {path}. Its report is {path / 'report.html'}")
    say(f"Verdict. {summary['verdict']['text']}")


def times_passed(interval: int, previous: int, step: int) -> int:
    """How many multiples of `interval` lie after `previous`, up to and including `step`."""
    return step // interval - previous // interval


@dataclass
class _History:
    """What the loop itself carries from step to step, and so keeps in a checkpoint."""

    before: dict[str, Any] = field(default_factory=dict)
    recent: list[Metrics] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)
    best_step: int | None = None
    best_merit: float = -math.inf
    replaceable_inputs: dict[str, str] = field(default_factory=dict)


@dataclass
class _Loop:
    trainer: Trainer
    config: RunConfig
    path: Path
    folder: RunFolder | None  # only the main process writes
    ranks: Ranks
    started: float
    notes: list[str]
    """What was said of the data as it was read."""
    history: _History = field(default_factory=_History)
    report_due: float = 0.0
    saved_step: int = 0

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def start(self) -> None:
        trainer = self.trainer
        trainer.stopwatch.seconds["start-up"] += time.perf_counter() - self.started
        facts = lasting_settings(self.config) | lasting_setup(trainer.setup) | dict(trainer.replaceable_inputs)
        self.ranks.check_alike(facts | {"steps": trainer.last_step})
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
            self.evaluate_untrained()
        for kind, warning in trainer.initial_warnings.items():
            self.warn(kind, warning)
        self.history.replaceable_inputs = dict(trainer.replaceable_inputs)

    def evaluate_untrained(self) -> None:
        before = self.evaluation(self.trainer.evaluate)
        self.history.before = plain(before.metrics)
        _say_held_out("before", before)
        if before.rows and (sensitivity := self.trainer.sensitivity(before.rows)):
            say(sensitivity)
        if self.folder:
            self.folder.write_evaluation("before", before.rows)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        trainer, step = self.trainer, checkpoint["step"]
        check_same_setup(self.path, checkpoint["setup"], trainer.setup)
        if trainer.last_step < min(step, checkpoint["last_step"]):
            raise UserError(f"{self.path} has taken {step} steps, more than --steps {trainer.last_step}.")
        self.history = _History(
            **{each.name: checkpoint[each.name] for each in fields(_History) if each.name in checkpoint}
        )
        if trainer.evaluates_again_on_resume or checkpoint["format_version"] == 1:  # It has no fingerprints.
            self.evaluate_untrained()
        trainer.load_state_dict(checkpoint["trainer"])
        trainer.step = self.saved_step = step
        for name, was in self.history.replaceable_inputs.items():
            if trainer.replaceable_inputs.get(name) != was:
                self.history.best_step, self.history.best_merit = None, -math.inf
                change = f"The {name} changed after step {step}. The verdict scores both models with the new one."
                self.warn(f"{name} {step}", change)
        self.started -= checkpoint["seconds"]
        for phase, seconds in checkpoint["timing"].items():
            trainer.stopwatch.seconds[phase] += seconds
        say(f"Resuming from step {step}.")

    def take_steps(self, callbacks: Sequence[Callback]) -> None:
        trainer, config = self.trainer, self.config
        saved_at = time.monotonic()
        display = progress_display(trainer.step, trainer.last_step, visible=self.ranks.is_main)
        with deferred_signals() as signals, display as show:
            while trainer.step < trainer.last_step:
                previous = trainer.step
                with self.saving_on_failure():
                    line, samples = self.take_step()
                    with suppress(OSError):  # The terminal may have gone.
                        show(trainer.step, {name: line.get(name) for name in trainer.shown})
                    self.watch(line)
                    called_off = self.is_called_off(callbacks, line, samples)

                if config.save_every:
                    due = times_passed(config.save_every, previous, trainer.step) > 0
                else:
                    due = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
                # While updates are being skipped, a save would only push out a checkpoint from before the trouble.
                due &= math.isfinite(line.get("grad_norm") or 0)
                due |= self.history.best_step == trainer.step
                votes = self.ranks.gather((due, called_off, next(iter(signals), 0)))
                due, called_off, stop_signal = map(max, zip(*votes, strict=True))
                if due or called_off or stop_signal or trainer.step >= trainer.last_step:
                    with trainer.stopwatch("saving"):
                        self.save()
                    saved_at = time.monotonic()
                if time.monotonic() > self.report_due:
                    self.report()
                if stop_signal:
                    raise RunStopped(self.how_to_resume(), 128 + stop_signal)
                if called_off:
                    return

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """A reward or a callback that fails does not cost the steps since the last checkpoint."""
        try:
            yield
        except (Exception, SystemExit) as error:
            is_worth_saving = self.trainer.step > self.saved_step and not isinstance(error, Diverged)
            if is_worth_saving and self.trainer.is_between_steps and self.ranks.all_know_of(error):
                self.save()
                say(self.how_to_resume())
            raise

    def how_to_resume(self) -> str:
        return f"Saved step {self.trainer.step}. Add --out {self.path} --resume to the same command to continue."

    def is_called_off(self, callbacks: Sequence[Callback], line: Metrics, samples: Rows) -> bool:
        called_off = False
        with ExitStack() as cleanup:
            extras = {**self.trainer.callback_extras(cleanup), "samples": lambda: samples}
            for callback in callbacks:
                try:
                    call_with(callback, [dict(line)], extras)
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
            self.folder.write_report(so_far | {"data": self.notes, "timing": self.trainer.stopwatch.seconds})
        # A long log takes longer to draw, and must not slow the run.
        self.report_due = began + max(SECONDS_BETWEEN_REPORTS, 200 * (time.monotonic() - began))

    def take_step(self) -> tuple[Metrics, Rows]:
        trainer, previous, began = self.trainer, self.trainer.step, time.perf_counter()
        trainer.is_between_steps = False
        with trainer.stopwatch("updates"):
            outcome = trainer.train_step()
        line = {"step": trainer.step, "seconds": time.perf_counter() - began, **outcome.metrics}
        try:
            if self.config.eval_every and times_passed(self.config.eval_every, previous, trainer.step):
                held_out = self.evaluation(trainer.evaluate)
                line |= {f"eval_{name}": value for name, value in held_out.metrics.items()}
                if held_out.metrics and (merit := trainer.merit(held_out)) > self.history.best_merit:
                    self.history.best_step, self.history.best_merit = trainer.step, merit
        finally:
            if self.folder:
                self.folder.append("samples.jsonl", ({"step": trainer.step, **row} for row in outcome.rows))
                self.folder.append("metrics.jsonl", [line])
            trainer.is_between_steps = True
        return line, outcome.rows

    def watch(self, line: Metrics) -> None:
        """Check the last few steps and print each kind of warning once. A shorter run is checked at its last step."""
        history = self.history
        history.recent = [*history.recent, plain(line)][-STEPS_WATCHED:]
        if len(history.recent) == STEPS_WATCHED or self.trainer.step >= self.trainer.last_step:
            for kind, concern in self.trainer.warnings(history.recent).items():
                self.warn(kind, concern, f"At step {self.trainer.step}: ")

    def warn(self, kind: str, warning: str, when: str = "") -> None:
        if kind not in self.history.warnings:
            self.history.warnings[kind] = when + warning
            say(f"Warning: {warning}")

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
        self.saved_step = self.trainer.step

    def finish(self) -> Run:
        trainer, history = self.trainer, self.history
        after = self.evaluation(trainer.evaluate_result)
        if trainer.exports_best and history.best_step and history.best_merit > trainer.merit(after):
            trainer.load_state_dict(self.checkpoints.load(history.best_step)["trainer"])
            after = self.evaluation(trainer.evaluate_result)
            after.metrics["policy_step"] = history.best_step
        _say_held_out("after", after)
        first_rows = self.ranks.gather(self.folder.read_evaluation("before") if self.folder else [])[0]
        before = self.evaluation(lambda: trainer.reassess(Outcome(history.before, first_rows), after))
        summary: dict[str, Any] = {
            "steps": trainer.step,
            "world_size": self.ranks.size,
            "before": plain(before.metrics),
            "after": after.metrics,
            "best_step": history.best_step,
            "warnings": list(history.warnings.values()),
            "data": self.notes,
            "fingerprints": history.replaceable_inputs,
        }
        trainer.prepare_export()
        if self.folder:
            summary["verdict"] = trainer.verdict(before.rows, after.rows)
            with trainer.stopwatch("saving"):
                self.folder.write_model(trainer.export, summary)
            self.folder.write_evaluation("before", before.rows)
            self.folder.write_evaluation("after", after.rows)
            summary["seconds"] = time.perf_counter() - self.started
            self.folder.write_summary(summary)
            self.report()
            announce(self.path, summary)
        return Run(self.path, self.ranks.gather(summary)[0])
