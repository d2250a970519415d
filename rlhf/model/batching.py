"""Split a step's work by tokens: between processes, and into micro-batches that fit in memory."""

import math
from collections.abc import Sequence

from rlhf.group import Tokens, Unit, shared_length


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


def share_of(units: Sequence[Unit], rank: int, ranks: int) -> list[int]:
    """One process's part: a consecutive run, so that groups stay together, of about equal tokens."""
    costs = _added_tokens(units)
    share, done, total = [], 0, sum(costs)
    for index, cost in enumerate(costs):
        if int((done + cost / 2) * ranks / total) == rank:
            share.append(index)
        done += cost
    return share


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
