"""Settings: flat dataclasses whose annotations are checked, whether they come from flags, a file or code."""

import dataclasses
import functools
import inspect
import json
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Ge, Gt, Le, Lt

from classic.runtime.errors import SETTINGS, UserError
from classic.runtime.run.secrets import REDACTED, redact

FORMAT_VERSION = 2
# What config.json records about a run beside its settings.
RECORD_KEYS = ("format_version", "command", "versions", "setup")
# In `setup`, what a setting's name starts with where an argument took its place.
GIVEN = "given_"
# These are for the person who types the command to decide, and no file can.
NEVER_RECORDED = ("resume", "trust_remote_code")

Count = Annotated[int, Ge(0)]
PositiveCount = Annotated[int, Ge(1)]
Amount = Annotated[float, Ge(0)]
PositiveAmount = Annotated[float, Gt(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
BatchCount = Annotated[int, Ge(1), Le(2**16)]
"""How many of something there are at once. The limit is far above real use, and keeps a typo from filling memory."""
GroupSize = Annotated[int, Ge(2), Le(2**16)]
Seed = Annotated[int, Ge(0), Lt(2**32)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def json_object(name: str, text: str) -> dict[str, Any]:
    """A setting that holds keyword arguments."""
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError):
        raise UserError(f"""{flag(name)} should be a JSON object, such as '{{"name": false}}'.""") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its annotation."""

    topics: ClassVar[Mapping[str, str]] = {}
    """The headings of --help, each with the names of its settings. The rest come last."""

    def __init_subclass__(cls) -> None:
        SETTINGS.update(inspect.get_annotations(cls))

    def __post_init__(self) -> None:
        from pydantic import ValidationError  # not at the top: --help does not need it

        for name, adapter in _adapters(type(self)).items():  # type: ignore[arg-type]
            value = getattr(self, name)
            try:
                checked = adapter.validate_python(_without_paths(value))
            except ValidationError as error:
                raise UserError(f"{flag(name)} is {value!r}. {error.errors()[0]['msg']}.") from None
            object.__setattr__(self, name, checked)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    """The settings that every training run has."""

    known_by_content: ClassVar[tuple[str, ...]] = ()
    """The settings that name an input which the trainer fingerprints, and which may therefore be moved."""

    out: str | None = None
    """The run folder. Default: a new one under runs/."""
    seed: Seed = 0
    """The seed for every random draw."""
    eval_every: Count = 0
    """Steps between evaluations. 0 evaluates only before and after."""
    save_every: Count = 0
    """Steps between checkpoints. 0 saves one every ten minutes."""
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Trackers to send each step's metrics to."""
    resume: bool = False
    """Continue the run in --out, or start it if there is none."""


def _without_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_paths(each) for each in value]
    return os.fspath(value) if isinstance(value, Path) else value


@functools.cache
def _adapters(settings: type) -> dict[str, Any]:
    from pydantic import ConfigDict, TypeAdapter

    hints = typing.get_type_hints(settings, include_extras=True)
    return {
        field.name: TypeAdapter(hints[field.name], config=ConfigDict(allow_inf_nan=False))
        for field in dataclasses.fields(settings)
    }


def read_record(path: Path) -> dict[str, Any]:
    """A run's config.json, or a hand-written file of settings."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the settings in {path}, which should be JSON: {error}") from None
    if not isinstance(record, dict):
        raise UserError(f'{path} should hold one JSON object, such as {{"steps": 100}}.')
    check_format(record, path)
    return record


def settings_as_used(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with what Python objects replaced put right. It is safe to show them."""
    given = {name[len(GIVEN) :]: each for name, each in record.get("setup", {}).items() if name.startswith(GIVEN)}
    return {name: redact(value) for name, value in {**record, **given}.items() if name not in (*RECORD_KEYS, "out")}


def check_format(record: dict[str, Any], path: Path) -> None:
    if record.get("format_version", FORMAT_VERSION) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade to open it."
        )


def check_not_redacted(name: str, value: Any) -> None:
    if REDACTED in str(value):
        raise UserError(f"{flag(name)} held a secret, which the run did not record. Give {flag(name)} again.")


def read_settings(path: Path, settings: type[Settings]) -> dict[str, Any]:
    """The fields of `settings` that a file gives. Any other key is an error."""
    given = {name: value for name, value in read_record(path).items() if name not in RECORD_KEYS}
    if unknown := given.keys() - {field.name for field in dataclasses.fields(settings)}:
        raise UserError(f"{path} has settings that this command lacks: {', '.join(sorted(unknown))}.")
    if given.get("trust_remote_code"):
        raise UserError(f"{path} asks to run a model's own code. Only --trust-remote-code can allow that.")
    return given


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Settings):
    """Write report.html for one run, or for several side by side. A run may still be going."""

    runs: tuple[str, ...] = ()
    """Run folders, or folders of them. Runs that differ only in their seed are drawn as one band."""
    out: str | None = None
    """The file to write. Default: report.html in the folder if one is given, and otherwise here."""
