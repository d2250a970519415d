"""Run folders as a report reads them, finished or not."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from classic.runtime.config import read_record, settings_as_used
from classic.runtime.errors import UserError
from classic.runtime.system.files import read_lines
from classic.runtime.verdict import no_verdict


@dataclass
class StoredRun:
    path: Path
    name: str

    @cached_property
    def record(self) -> dict[str, Any]:
        return read_record(self.path / "config.json")

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings_as_used(self.record)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        return self._optional("summary.json")

    @cached_property
    def known(self) -> dict[str, Any]:
        """The summary, as far as there is one, and the timing."""
        return self._optional("progress.json") | self.summary

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return list(self.lines("metrics.jsonl"))

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def verdict(self) -> dict[str, Any]:
        verdict = self.summary.get("verdict") or no_verdict(f"the run has not finished, and is at step {self.step:,}")
        if (judged := self.summary.get("steps", self.step)) < self.step:
            since = f"That was at step {judged:,}. The run has gone on to step {self.step:,}, and has not finished."
            return verdict | {"text": f"{verdict['text']} {since}"}
        return verdict

    def lines(self, log: str) -> Iterator[dict[str, Any]]:
        try:
            yield from read_lines(self.path / log)
        except ValueError as error:
            raise UserError(f"{self.path / log} is damaged: {error}") from None

    def _optional(self, name: str) -> dict[str, Any]:
        return read_record(self.path / name) if (self.path / name).exists() else {}


@dataclass(frozen=True)
class Family:
    """Runs that differ only in their seed."""

    name: str
    runs: list[StoredRun]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """That of the run with --seeds that made them, if it was one."""
        whole = StoredRun(self.runs[0].path.parent, self.name)
        is_whole = _is_run(whole.path) and len(whole.summary.get("seeds", ())) == len(self.runs)
        return whole.summary if is_whole and self.runs[0].path.name.startswith("seed-") else {}

    @property
    def verdict(self) -> dict[str, Any] | None:
        return self.summary.get("verdict")


def find_runs(folders: Sequence[Path]) -> list[Family]:
    if not folders:
        raise UserError("Give one or more run folders.")
    paths = list(dict.fromkeys(path.resolve() for folder in folders for path in _runs_in(folder)))
    root = os.path.commonpath([path.parent for path in paths])
    alike: dict[str, list[StoredRun]] = {}
    for path in paths:
        run = StoredRun(path, str(path.relative_to(root)))
        lasting = {"command": run.record["command"], "setup": run.record.get("setup"), **run.settings, "seed": None}
        # Two runs with one seed differ in something that was not recorded, such as a model object.
        places = (alike.setdefault(json.dumps([lasting, count], sort_keys=True), []) for count in itertools.count())
        next(runs for runs in places if all(each.settings["seed"] != run.settings["seed"] for each in runs)).append(run)
    return [Family(_name_of(runs), runs) for runs in alike.values()]


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, or the runs inside it: a run's seeds, or a pipeline's stages."""
    if _is_run(folder) and not read_record(folder / "config.json").get("seeds"):
        return [folder]
    inside = [each for each in sorted(folder.glob("*/")) if _is_run(each)]
    if not inside:
        raise UserError(f"{folder} is not a run folder, and holds none: there is no run's config.json.")
    return [path for each in inside for path in _runs_in(each)]


def _is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and "command" in read_record(folder / "config.json")


def _name_of(runs: Sequence[StoredRun]) -> str:
    if len(runs) == 1:
        return runs[0].name
    stems = {re.sub(r"[-_/]?(seed)?[-_]?\d+$", "", run.name) or run.path.parent.name for run in runs}
    return f"{stems.pop() if len(stems) == 1 else runs[0].name} ({len(runs)} seeds)"
