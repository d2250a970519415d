"""Ctrl-C, SIGTERM and SIGHUP, held back until there is a whole step to save."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from classic.runtime.errors import RunStopped

SECONDS_FOR_USER_CODE = 10.0
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Interrupted(BaseException):
    """Not an `Exception`, so that a retry loop in the user's code cannot swallow it."""


@dataclass
class _Deferral:
    received: list[int] = field(default_factory=list)
    first_at: float = 0.0
    in_user_code: bool = False
    usual_handlers: dict[int, Any] = field(default_factory=dict)
    over: threading.Event = field(default_factory=threading.Event)

    def handle(self, number: int, _frame: object) -> None:
        if not self.received:
            self.first_at = time.monotonic()
            with suppress(OSError):  # Not `print`, which the signal may have interrupted.
                os.write(2, _notice().encode())
            if hasattr(signal, "pthread_kill"):
                threading.Thread(target=self.repeat_signal, daemon=True).start()
        self.received.append(number)
        waited = time.monotonic() - self.first_at
        # Launchers pass on the signal that the terminal has just sent, which is not a second request.
        if number == signal.SIGINT and waited > 1:
            raise KeyboardInterrupt
        if self.in_user_code and waited >= SECONDS_FOR_USER_CODE:
            raise _Interrupted

    def repeat_signal(self) -> None:
        """Only a signal can wake the main thread from a call that hangs."""
        while not self.over.wait(SECONDS_FOR_USER_CODE):
            if self.in_user_code:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


_active: list[_Deferral] = []


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals. A later Ctrl-C stops at once."""
    deferral = _Deferral()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    deferral.usual_handlers[number] = signal.signal(number, deferral.handle)
                    stack.callback(signal.signal, number, deferral.usual_handlers[number])
            _active.append(deferral)
            stack.callback(_active.remove, deferral)
            stack.callback(deferral.over.set)
        yield deferral.received


@contextmanager
def interruptible(name: str) -> Iterator[None]:
    """The user's own code, which a signal stops after a while if it does not return."""
    deferral = _active[-1] if _active else _Deferral()
    try:
        deferral.in_user_code = True
        yield
    except _Interrupted:
        raise RunStopped(f"{name} was still running after the signal.", 128 + deferral.received[0]) from None
    finally:
        deferral.in_user_code = False


def _notice() -> str:
    notice = "\nSaving at the end of this step. Ctrl-C again stops without saving.\n"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        notice += (
            "The launcher kills its workers after 30 seconds, unless TORCH_ELASTIC_SHUTDOWN_TIMEOUT allows more. "
            "If this step takes longer, it is not saved, and --resume goes on from the last checkpoint.\n"
        )
    return notice


# A forked worker would inherit our handler, and outlive the SIGTERM with which a `multiprocessing.Pool` ends it.
# That signal can come before the worker has run a line, so it is blocked until the usual handlers are back.
_forking = threading.local()


def _block_signals() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS if _active else ())


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_usual_handlers() -> None:
    for deferral in reversed(_active):
        for number, handler in deferral.usual_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_usual_handlers)
