"""Split a step's work by tokens: between processes, and into micro-batches that fit in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rlhf.model.hardware import micro_batch_budget
from rlhf.model.network import Network
from rlhf.types import Tokens, Unit, shared_length


def micro_batches(units: Sequence[Unit], budget: int, *, packed: bool) -> list[slice]:
    """Consecutive runs that each compute about `budget` tokens at most. A larger unit runs alone."""
    costs = _added_tokens(units)
    if packed and (total := sum(costs)) > budget:
        # Even batches: a small last one would read every weight for little work.
        budget = min(budget, math.ceil(1.2 * total / math.ceil(total / budget)))
    batches = []
    start = computed = rows = longest = 0
    for index, (unit, cost) in enumerate(zip(units, costs, strict=True)):
        length = max(map(len, unit))
        rows, longest = rows + len(unit), max(longest, length)
        computed = computed + cost if packed else rows * longest
        if computed > budget and index > start:
            batches.append(slice(start, index))
            start, computed, rows, longest = index, _added_tokens([unit])[0], len(unit), length
    return [*batches, slice(start, len(units))] if units else []


@dataclass
class MicroBatcher:
    """Sizes micro-batches from memory, and remembers having run out of it."""

    requested: int = 0
    """--micro-batch-tokens."""
    ceiling: float = math.inf
    _largest: int = 0

    def split(self, units: Sequence[Unit], networks: Sequence[Network]) -> list[slice]:
        longest = max((len(each) for unit in units for each in unit), default=0)
        shared = max((shared_length(a[-1].prompt, b[0].prompt) for a, b in pairwise(units)), default=0)
        budget = int(min(self.requested or micro_batch_budget(networks, shared), self.ceiling))
        batches = micro_batches(units, budget, packed=networks[0].packed)
        divisible = (units[batch] for batch in batches if batch.stop - batch.start > 1)
        self._largest = min(budget, max((longest * sum(map(len, batch)) for batch in divisible), default=0))
        return batches

    def shrink(self) -> str | None:
        """Halve the micro-batches of the last split and say so, unless each was already a single unit."""
        if not self._largest:
            return None
        self.ceiling = max(1, self._largest // 2)
        return f"micro-batches of {self.ceiling:,} tokens"


def share_of(units: Sequence[Unit], rank: int, ranks: int) -> slice:
    """One process's part: a consecutive run, so that groups stay together, of about equal tokens."""
    if ranks == 1:
        return slice(0, len(units))
    costs = np.array(_added_tokens(units))
    middles = costs.cumsum() - costs / 2
    start, stop = np.searchsorted(middles * ranks, costs.sum() * np.array([rank, rank + 1])).tolist()
    return slice(start, stop)


def tokens_in(unit: Unit, *, packed: bool) -> int:
    """What it takes to compute a unit alone. In a pack, each turn of an episode reuses the ones before."""
    return _added_tokens([unit])[0] if packed else sum(map(len, unit))


def _added_tokens(units: Sequence[Unit]) -> list[int]:
    """What each unit adds to a pack that holds the one before it. Scored tokens always count."""
    costs = []
    previous: Tokens = []
    for unit in units:
        costs.append(0)
        for each in unit:
            costs[-1] += len(each) - shared_length(previous, each.prompt)
            previous = each.prompt + each.tokens
    return costs
