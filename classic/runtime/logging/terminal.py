"""Messages for people. They go to stderr, which leaves stdout to results."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

from classic.runtime.errors import RunStopped

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Beyond those that JSON escapes: other controls, line separators, overrides of direction, and halves of characters.
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_notes: ContextVar[list[str]] = ContextVar("notes")
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(
        lambda match: ("\\x{:02x}" if match[0] < "\xff" else "\\u{:04x}").format(ord(match[0])), text
    )


def readable_json(value: object) -> str:
    """One line of JSON for stdout, with text in any script left as it is, unless stdout cannot carry it."""
    if (text := _to_json(value)).isascii():
        return text.replace("\x7f", "\\u007f")
    if "utf" not in (sys.stdout.encoding or "utf").lower():
        return json.dumps(value, default=str)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, *, from_any_process: bool = False) -> None:
    """Print once, however many processes are running, unless it is news of this process alone."""
    if from_any_process or is_main_process():
        try:
            print(printable(message), file=sys.stderr, flush=True)
        except OSError:  # A closed pipe or terminal is no reason to lose a run.
            discard(sys.stderr)


def note(message: str) -> None:
    """Say what became of the data. A run keeps it in its summary."""
    _notes.get([]).append(message)
    say(message)


@contextmanager
def keeping_notes() -> Iterator[list[str]]:
    token = _notes.set([])
    try:
        yield _notes.get()
    finally:
        _notes.reset(token)


def print_results(lines: Iterable[object]) -> None:
    """To stdout, for as long as it is read: `| head` closes it early."""
    for line in lines:
        if not _is_written(print, line):
            return
    _is_written(sys.stdout.flush)


def _is_written(write: Callable[..., object], *arguments: object) -> bool:
    try:
        write(*arguments)
    except OSError as error:
        discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise RunStopped(f"Could not write the output: {error.strerror}.") from None
        return False
    return True


def discard(stream: TextIO) -> None:
    """Send the rest nowhere. Python would otherwise fail again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def number(value: object) -> str:
    """A metric to four digits, or a dash for one that was not measured."""
    if isinstance(value, list):
        return " ".join(map(number, value))
    return f"{value:.4g}" if isinstance(value, float) else "–" if value is None else str(value)


def describe(metrics: Mapping[str, object]) -> str:
    """`reward 0.412  kl 0.0031`, leaving out what was not measured."""
    return "  ".join(f"{name} {number(value)}" for name, value in metrics.items() if value is not None)


def name_of(function: object) -> str:
    named = getattr(function, "func", function)  # a functools.partial has no name of its own
    return getattr(named, "__name__", type(named).__name__)
