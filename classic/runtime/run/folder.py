"""The run folder: one writer at a time, and never an earlier run overwritten."""

import itertools
import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from classic.runtime.config import FORMAT_VERSION, ReportConfig, RunConfig, read_record
from classic.runtime.errors import UserError, first_line
from classic.runtime.logging.terminal import say
from classic.runtime.report import write_report
from classic.runtime.run.card import model_card
from classic.runtime.run.export import MANIFEST, adopt, write_export
from classic.runtime.run.resuming import check_same_settings, recorded_settings
from classic.runtime.system.files import read_lines, remove, replacing, sync, to_json, write_json, writing

LOGS = ("metrics.jsonl", "samples.jsonl")
_CONTENTS: tuple[str, ...] = (
    "config.json",
    "summary.json",
    "model",
    "checkpoints",
    "evaluation",
    "progress.json",
    "report.html",
)
_CONTENTS += (MANIFEST, *LOGS)
_LIBRARIES = ("tandem-rl", "torch", "transformers", "accelerate", "peft", "gymnasium", "numpy")


class RunFolder:
    """Where a run keeps its settings, logs, checkpoints and model."""

    def __init__(self, path: Path, command: str, config: RunConfig) -> None:
        self.path = path
        self.command = command
        self.config = config

    def check_is_free(self) -> None:
        if found := [name for name in _CONTENTS if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} already holds a run ({found[0]}). Choose another --out, "
                "or add --resume to continue that run."
            )

    def begin(self, setup: dict[str, Any], log_sizes: dict[str, int]) -> None:
        """Record the settings, and cut off what was logged after the checkpoint, as those steps are taken again.

        An earlier summary stays, with the model that it describes, until there are new ones.
        """
        if (self.path / "model").is_dir() and not (self.path / MANIFEST).exists():
            summary = read_record(self.path / "summary.json") if (self.path / "summary.json").exists() else {}
            adopt(
                self.path, model_card(read_record(self.path / "config.json"), summary) if "verdict" in summary else ""
            )
        with writing(self.path):
            for log, size in self.log_sizes().items():
                os.truncate(self.path / log, min(size, log_sizes.get(log, 0)))
        versions = {"python": platform.python_version()}
        for name in _LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        about = {"format_version": FORMAT_VERSION, "command": self.command}
        worked_out = {"setup": setup, "versions": versions}
        write_json(self.path / "config.json", about | recorded_settings(self.config) | worked_out)

    def append(self, log: str, records: Iterable[Mapping[str, Any]]) -> None:
        if lines := "".join(to_json(record) + "\n" for record in records):
            with writing(self.path / log), (self.path / log).open("a") as file:
                file.write(lines)

    def log_sizes(self) -> dict[str, int]:
        return {log: (self.path / log).stat().st_size for log in LOGS if (self.path / log).exists()}

    def sync_logs(self) -> dict[str, int]:
        """The logs' sizes, once that much of them is safely on the disk."""
        for log in (sizes := self.log_sizes()):
            with writing(self.path / log):
                sync(self.path / log)
        return sizes

    def write_evaluation(self, moment: str, rows: Iterable[dict[str, Any]]) -> None:
        if lines := "".join(to_json(row) + "\n" for row in rows):
            with replacing(self.path / "evaluation" / f"{moment}.jsonl") as scratch:
                scratch.write_text(lines)

    def read_evaluation(self, moment: str) -> list[dict[str, Any]]:
        return list(read_lines(self.path / "evaluation" / f"{moment}.jsonl"))

    def write_model(self, export: Callable[[Path], None], summary: dict[str, Any]) -> None:
        def write(scratch: Path) -> None:
            export(scratch)
            card = model_card(read_record(self.path / "config.json"), summary)
            (scratch / "README.md").write_text(card, "utf-8", "replace")

        write_export(self.path, write)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """This marks the run as finished."""
        write_json(self.path / "summary.json", summary)

    def write_report(self, progress: dict[str, Any]) -> None:
        try:
            write_json(self.path / "progress.json", progress)
            write_report(ReportConfig(runs=(str(self.path),)))
        except Exception as error:  # whatever went wrong, it is not worth a run
            say(f"The report could not be written: {first_line(error)}")


@contextmanager
def claim(command: str, config: RunConfig) -> Iterator[RunFolder]:
    """Hold the run's folder for this process. A run that fails before its first step leaves nothing."""
    if config.resume and not config.out:
        raise UserError("--resume needs --out, the folder of the run to continue.")
    try:
        path = Path(config.out).expanduser() if config.out else _new_folder(command)
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is writing to {path}. Stop it, or choose another --out.") from None
    except OSError as error:
        place = config.out or "runs/"
        raise UserError(f"Cannot write to {place}: {error.strerror}. Fix that, or choose another --out.") from None

    folder = RunFolder(path, command, config)
    resuming = config.resume and (path / "config.json").exists()
    with lock:
        if resuming:
            check_same_settings(path, command, config)
        else:
            folder.check_is_free()
        try:
            yield folder
        except BaseException:
            if not resuming and not folder.log_sizes():
                for name in _CONTENTS:
                    remove(path / name)
            raise


def _new_folder(command: str) -> Path:
    stem = f"runs/{command.split()[-1]}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path(f"{stem}-{count}" if count > 1 else stem) for count in itertools.count(1))
    return next(path for path in candidates if not path.exists())
