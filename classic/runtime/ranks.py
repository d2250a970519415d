"""The processes that share a run."""

from typing import TypeVar

T = TypeVar("T")


class Ranks:
    """One process on its own. `rlhf.learner.Cluster` is the same thing for several."""

    rank = 0
    size = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order. All of them must call it."""
        return [value]
