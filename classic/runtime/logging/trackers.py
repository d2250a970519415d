"""TensorBoard and Weights & Biases, through Accelerate's trackers. Nothing is imported unless one is asked for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from classic.runtime.errors import UserError, first_line
from classic.runtime.run.trainer import Callback, Metrics

# W&B would otherwise upload the command line and the terminal's output, with any secret in them.
_DISCREET = {"x_disable_meta": True, "console": "off"}


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise UserError(f"--log-with {name} needs that package. Run `pip install {name}`.")


@contextmanager
def tracking(names: Sequence[str], run: Path, settings: dict[str, Any], first_step: int) -> Iterator[Callback]:
    """Yield a callback that sends a step's metrics to each tracker. They are never sent prompts or replies."""
    trackers = []
    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            trackers.append(_start(name, run, settings, first_step))
            stack.callback(trackers[-1].finish)

        def send(line: Metrics) -> None:
            for tracker in trackers:
                metrics = {name: value for name, value in line.items() if isinstance(value, int | float)}
                tracker.log(metrics, step=metrics.pop("step"))

        yield send


def _start(name: str, run: Path, settings: dict[str, Any], first_step: int) -> Any:
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    PartialState()  # trackers ask it which process is the main one
    if name == "tensorboard":  # steps that a resumed run takes again replace the earlier ones
        tracker = TensorBoardTracker("tensorboard", run, purge_step=first_step + 1)
    else:
        tracker = WandBTracker("tandem", name=run.resolve().name, config=settings, settings=_DISCREET)
    try:
        tracker.start()
    except Exception as error:  # W&B has kinds of its own, for no login and no network
        raise UserError(f"--log-with {name} could not start: {first_line(error)}") from error
    return tracker
