"""Errors that are told to the user in a sentence, with no traceback."""


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the fix; commands exit with status 2."""


class RunStopped(RuntimeError):
    """A run ended before its last step. The message says why and how to go on."""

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
