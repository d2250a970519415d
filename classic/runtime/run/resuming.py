"""What has to be the same for a run to be continued."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from classic.runtime.config import GIVEN, NEVER_RECORDED, RunConfig, flag, read_record
from classic.runtime.errors import UserError
from classic.runtime.run.secrets import REDACTED, redact

# None of these changes what the steps so far would have been.
_MAY_CHANGE = {
    *("out", "steps", "save_every", "export_best", "log_with"),
    *("device", "threads", "fsdp", "micro_batch_tokens", "activation_checkpointing"),
}


def recorded_settings(config: RunConfig) -> dict[str, Any]:
    settings = json.loads(json.dumps(dataclasses.asdict(config)))
    return {name: redact(value) for name, value in settings.items() if name not in NEVER_RECORDED}


def lasting_settings(config: RunConfig) -> dict[str, Any]:
    """Those that every process, and every resumption, of one run must share."""
    free = _MAY_CHANGE.union(config.known_by_content)
    return {name: value for name, value in recorded_settings(config).items() if name not in free}


def lasting_setup(setup: Mapping[str, Any]) -> dict[str, Any]:
    """Without the names of inputs, since the rest of it knows them by their content."""
    return {name: value for name, value in setup.items() if not name.startswith(GIVEN)}


def earlier_record(config: object) -> dict[str, Any]:
    """The config.json of the run that these settings resume. It is empty if they resume none."""
    if not getattr(config, "resume", False) or not (out := getattr(config, "out", None)):
        return {}
    file = Path(out, "config.json").expanduser()
    return read_record(file) if os.access(file, os.R_OK) else {}  # If it is out of reach, claiming it says so.


def check_same_settings(run: Path, command: str, config: RunConfig) -> None:
    earlier, settings = read_record(run / "config.json"), lasting_settings(config)
    if earlier.get("command") != command:
        raise UserError(f"{run} holds no `{command}` run to resume. Choose another --out.")
    if earlier.get("format_version") == 1:  # It knew models and rewards only by name.
        named = {name: each for name, each in recorded_settings(config).items() if name in ("model", "reward", "judge")}
        settings |= {
            name: each for name, each in named.items() if _as_paths(each) != _as_paths(earlier.get(name, each))
        }
    differences = [
        f"{flag(name)} was {was!r} and is now {value!r}"
        for name, value in settings.items()
        if not _may_be_equal(was := redact(earlier.get(name, value)), value)
    ]
    if differences:
        raise UserError(
            f"Cannot resume {run} with other settings: {'; '.join(differences)}. Restore them, or choose another --out."
        )


def check_same_setup(run: Path, earlier: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
    for name, value in lasting_setup(setup).items():
        if (was := earlier.get(name, value)) != value:
            raise UserError(
                f"Cannot resume {run}: its {name} was {was} and is now {value}. Restore it, or choose another --out."
            )


def _as_paths(setting: str | list[str]) -> list[str]:
    return [str(Path(each).expanduser().absolute()) for each in ([setting] if isinstance(setting, str) else setting)]


def _may_be_equal(first: Any, second: Any) -> bool:
    """A value that was left out of the record, in a setting that holds JSON, could have been anything."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_may_be_equal(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_may_be_equal, first, second))
    if first != second and all(isinstance(each, str) and each.startswith("{") for each in (first, second)):
        try:
            return _may_be_equal(json.loads(first), json.loads(second))
        except ValueError:
            return False
    return first == second or REDACTED in (first, second)
