"""A run's settings can name Python code. Runs get shared, so that code runs only if this user has named it before."""

import hashlib
import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from classic.runtime.config import flag
from classic.runtime.errors import UserError


def local_code(spec: str) -> Path | None:
    """The file of `file.py:function`, or the module of `module:Name-v0` if it is in the working directory."""
    if ".py:" in spec:
        return Path(spec.rpartition(":")[0]).expanduser().resolve()
    module, colon, _ = spec.partition(":")
    is_here = colon and PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd())])
    return Path.cwd().joinpath(*module.split(".")).resolve() if is_here else None


def remember(code: Path) -> None:
    """Note that the user has asked for this code to run."""
    with suppress(OSError, RuntimeError):  # Without a home to write to, they have to name it each time.
        _mark(code).parent.mkdir(parents=True, exist_ok=True)
        _mark(code).touch()


def make_importable(spec: str) -> None:
    """For the `module:Name-v0` that a user has given, if that module is in the working directory."""
    if module := local_code(spec):
        remember(module)
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # as `python -m` would find it


def check_trusted(name: str, value: Any, source: Path) -> None:
    """For a setting that came from a run's folder, and not from the user."""
    specs = [value] if isinstance(value, str) else value
    for spec in specs:
        if (name == "env" or ".py:" in spec) and (code := local_code(spec)) and not os.access(_mark(code), os.F_OK):
            raise UserError(
                f"{source} names code that you have not run here before: {code}. "
                f"If you have read it and trust it, add {flag(name)} {' '.join(specs)}"
            )


def _mark(code: Path) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state, "tandem-rl", "trusted", hashlib.sha256(os.fsencode(code)).hexdigest())
