"""Where a run's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Each moment counts towards one phase: the innermost that is running, unless an outer one is `whole`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase: str | None = None
        self._whole = False
        self._since = 0.0

    @contextmanager
    def __call__(self, phase: str, *, whole: bool = False) -> Iterator[None]:
        outer = self._phase, self._whole
        if not self._whole:
            self._switch(phase, whole)
        try:
            yield
        finally:
            self._switch(*outer)

    def _switch(self, phase: str | None, whole: bool) -> None:
        now = time.perf_counter()
        if self._phase:
            self.seconds[self._phase] += now - self._since
        self._phase, self._whole, self._since = phase, whole, now
