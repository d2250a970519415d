"""What a model was trained on, through all of its stages. It travels with the export, as training_record.json."""

import base64
import io
import json
from collections.abc import Iterable, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from classic.runtime.config import FORMAT_VERSION, read_record, settings_as_used
from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import keeping_notes, note
from rlhf.config import KIND_OF_DATA, TrainConfig
from rlhf.data import version_1
from rlhf.data.splits import read_splits
from rlhf.data.table import ExampleTable
from rlhf.model.loading import RECORD, Pretrained


@dataclass(frozen=True)
class Lineage:
    prompts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    """32 bits of each prompt's hash. That can confirm a guess at a prompt, but holds none of its text."""
    flaw: str = ""
    """For a reward model, how it failed its own check, if it did."""

    @classmethod
    def of(cls, pretrained: Pretrained) -> "Lineage":
        if record := pretrained.training_record:
            if "prompts" not in record:
                return _of_version_1(pretrained, record)
            try:
                return cls(np.frombuffer(base64.b64decode(record["prompts"]), "<u4"), str(record.get("flaw", "")))
            except (TypeError, ValueError):
                raise UserError(f"The {RECORD} of {pretrained.source} is damaged. Restore or remove it.") from None
        return cls()

    @classmethod
    def of_rows(cls, table: ExampleTable) -> "Lineage":
        return cls(np.unique(_shortened(table.keys)))

    @classmethod
    def joined(cls, lineages: Iterable["Lineage"]) -> "Lineage":
        return cls(np.unique(np.concatenate([cls().prompts, *(each.prompts for each in lineages)])))

    def has_seen(self, table: ExampleTable) -> np.ndarray:
        return np.asarray(np.isin(_shortened(table.keys), self.prompts).any(1))

    def save(self, folder: Path, prompt_format: Mapping[str, Any]) -> None:
        prompts = base64.b64encode(self.prompts.astype("<u4").tobytes()).decode()
        record = {"format_version": FORMAT_VERSION, **prompt_format, "flaw": self.flaw, "prompts": prompts}
        (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n")


def reward_model_flaw(held_out: Mapping[str, Any]) -> str:
    """How a reward model with these held-out metrics failed its check, if it did."""
    if "accuracy" not in held_out:
        return "was never checked on held-out pairs"
    ranked, by_length = f"ranked {held_out['accuracy']:.0%} of its held-out pairs rightly", held_out["longer_wins"]
    if (by_length := max(by_length, 1 - by_length)) > held_out["accuracy"]:
        return f"{ranked}, where length alone ranks {by_length:.0%}"
    return f"{ranked}, which could be chance" if held_out["accuracy_low"] <= 0.5 else ""


def _shortened(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(32)).astype(np.uint32)


def _of_version_1(pretrained: Pretrained, record: Mapping[str, Any]) -> Lineage:
    """That version kept no record, so the run's data is read again, if it is still there and the same."""
    run, command = pretrained.run_folder or Path(), record["command"].split()[-1]
    earlier = [Lineage.of(start)] if (start := pretrained.start) else []
    used = settings_as_used(record)
    settings = {name: used[name] for name in ("data", "eval_data", "columns", "prompt_suffix", "eval_limit")}
    for name in ("data", "eval_data"):  # A relative path is from wherever the run was launched, likely above it.
        places = (folder / settings[name] for folder in (Path(), *run.resolve().parents) if settings[name])
        settings[name] = next((str(place) for place in places if place.exists()), settings[name] and "")
    with suppress(UserError), keeping_notes(), redirect_stderr(io.StringIO()):
        config = TrainConfig(**settings)
        train, _ = version_1.split(*read_splits(config, KIND_OF_DATA[command]), config.eval_limit)
        if train.description == record["setup"]["data"]:
            earlier.append(Lineage.of_rows(train))
    if len(earlier) == bool(start):
        note(f"{run} has no record of its training prompts, and its data is not at hand, so they cannot be left out.")
    flaw = reward_model_flaw(read_record(run / "summary.json")["after"]) if command == "reward" else ""
    return Lineage(Lineage.joined(earlier).prompts, flaw)
