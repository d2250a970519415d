"""Errors that are told to the user in a sentence, with no traceback."""

import re
from contextvars import ContextVar

SETTINGS: dict[str, object] = {}
"""The type of every setting, by its name. Classes of settings add theirs as they are defined."""
on_command_line: ContextVar[bool] = ContextVar("on_command_line", default=False)

_FLAG = re.compile(
    r"(?<![\w'\"-])--(?P<no>no-)?(?P<name>[a-z][a-z-]*[a-z])(?: (?P<value>\w+=\S*?|[\w.:/-]*\w)(?=[.,:]?(?:\s|$)))?"
)
_PLAIN_VALUE = re.compile(r"\d+(\.\d+)?(e-?\d+)?")
_WORD_VALUE = re.compile(r"cpu|cuda|mps|math|.*[=:/\d].*")


class _Explained(Exception):
    """Its message is written with flags. A caller in Python reads the keywords that they stand for."""

    def __str__(self) -> str:
        return super().__str__() if on_command_line.get() else _FLAG.sub(_as_keyword, super().__str__())


def _as_keyword(flag: re.Match[str]) -> str:
    name, value = flag["name"].replace("-", "_"), flag["value"] or ""
    if name not in SETTINGS:
        return flag[0]
    if SETTINGS[name] is bool:
        return f"`{name}={not flag['no']}` {value}".rstrip()
    if _PLAIN_VALUE.fullmatch(value):
        return f"`{name}={value}`"
    if _WORD_VALUE.fullmatch(value):
        return f"`{name}={[value] if str(SETTINGS[name]).startswith('tuple') else value!r}`"
    return f"`{name}` {value}".rstrip()


class UserError(_Explained, ValueError):
    """A mistake in the input. The message names the cause and the fix, and a command exits with status 2."""


class RunStopped(_Explained, RuntimeError):
    """A run ended before its last step. The message says why, and how to continue."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Diverged(RunStopped):
    """Training gave numbers that are not finite."""


class StopTraining(Exception):
    """For a callback to raise. The run ends after this step, and is evaluated and exported as usual."""


def first_line(error: BaseException) -> str:
    """Enough of a library's error to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
