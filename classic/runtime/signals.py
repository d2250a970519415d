"""Ctrl-C and SIGTERM, held back until there is a whole step to save."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


def _notice() -> str:
    notice = "\nSaving at the end of this step. Ctrl-C again stops without saving.\n"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        notice += (
            "The launcher kills its workers after 30 seconds, unless TORCH_ELASTIC_SHUTDOWN_TIMEOUT allows more. "
            "If this step takes longer, it is not saved, and --resume goes on from the last checkpoint.\n"
        )
    return notice


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals. A later Ctrl-C stops at once."""
    received: list[int] = []
    first_at, notice = 0.0, _notice().encode()

    def note(number: int, _frame: object) -> None:
        nonlocal first_at
        # Launchers pass on the signal that the terminal has just sent, which is not a second request.
        if received and number == signal.SIGINT and time.monotonic() - first_at > 1:
            raise KeyboardInterrupt
        if not received:
            first_at = time.monotonic()
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, notice)
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
