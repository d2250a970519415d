"""The processes that share a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from classic.runtime.errors import RunStopped, UserError


class Ranks:
    """One process on its own. `rlhf.distributed.processes.Distributed` is the same thing for several."""

    rank = 0
    size = 1
    _shared_failure: BaseException | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, in rank order. All of them must call it."""
        return [value]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If this work fails in one process, it fails in all, which leaves them able to save together."""
        failure = None
        try:
            yield
        except (UserError, RunStopped) as error:
            failure = error
        failures = self.gather(failure)
        if shared := failure or next(filter(None, failures), None):
            self._shared_failure = shared
            raise shared

    def all_know_of(self, failure: BaseException) -> bool:
        return self.size == 1 or failure is self._shared_failure

    def check_alike(self, facts: dict[str, Any]) -> None:
        """Machines that were given other settings or data would train a model that none of them describes."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise UserError(f"The processes differ: {name} is {value} in 0, and {theirs.get(name)} in {rank}.")
