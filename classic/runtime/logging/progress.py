"""The progress display: a live bar in a terminal, and a line every few seconds in a log."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from classic.runtime.logging.terminal import describe, say

_SECONDS_BETWEEN_LINES = 3.0
_SECONDS_BETWEEN_FRAMES = 0.1


@contextmanager
def progress_display(
    first_step: int, last_step: int, *, visible: bool, unit: str = "step"
) -> Iterator[Callable[[int, Mapping[str, object]], None]]:
    """Yield a function that shows a step's metrics and the time left."""
    console = Console(stderr=True)
    live = visible and console.is_terminal
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    shown = time.monotonic()
    warmed_up: tuple[int, float] | None = None  # the first step can take far longer than the rest

    with Progress(*columns, console=console, auto_refresh=False, disable=not live) as bar:
        task = bar.add_task("", total=last_step, completed=first_step)

        def show(step: int, metrics: Mapping[str, object]) -> None:
            nonlocal shown, warmed_up
            now = time.monotonic()
            since_step, since = warmed_up = warmed_up or (step, now)
            pause = _SECONDS_BETWEEN_FRAMES if live else _SECONDS_BETWEEN_LINES
            if not visible or (now - shown < pause and step < last_step):
                return
            shown = now
            line = f"{unit} {step}/{last_step}  {describe(metrics)}"
            if step > since_step:
                left = (now - since) * max(last_step - step, 0) / (step - since_step)
                line += f"  {timedelta(seconds=round(left))} left"
            if live:
                bar.update(task, completed=step, description=line, refresh=True)
            else:
                say(line)

        yield show
