"""Running out of memory is a reason to try again with less at once, not to lose the run."""

import gc
from collections.abc import Callable

import torch

from classic.runtime.errors import RunStopped
from classic.runtime.logging.terminal import say

# On a CPU and on Apple's GPUs, torch raises a plain RuntimeError.
_SIGNS = ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def within_memory[T](attempt: Callable[[], T], economise: Callable[[], str | None], advice: str) -> T:
    """Attempt until it fits. `economise` makes the next attempt smaller and says how, or None if it cannot."""
    while True:
        try:
            return attempt()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if not (change := economise()):
                raise RunStopped(f"There is not enough memory. {advice}") from error
        # Only out here has the traceback let go of the failed attempt's tensors.
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        say(f"Out of memory, so trying again with {change}. Only rounding changes.", from_any_process=True)
