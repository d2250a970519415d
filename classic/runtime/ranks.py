"""The processes that share a run."""

from typing import Any, TypeVar

from classic.runtime.errors import UserError

T = TypeVar("T")


class Ranks:
    """One process on its own. `rlhf.cluster.Cluster` is the same thing for several."""

    rank = 0
    size = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order. All of them must call it."""
        return [value]

    def check_alike(self, facts: dict[str, Any]) -> None:
        """Machines that were given other settings or data would train a model that none of them describes."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise UserError(f"The processes differ: {name} is {value} in 0, and {theirs.get(name)} in {rank}.")
