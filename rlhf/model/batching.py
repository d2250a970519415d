"""Split a step's work by tokens: between processes, and into micro-batches that fit in memory."""

import math
from collections.abc import Sequence

from rlhf.group import Continuation, shared_length


def micro_batches(continuations: Sequence[Continuation], budget: int, *, packed: bool) -> list[slice]:
    """Consecutive runs that each compute about `budget` tokens at most. A longer member runs alone."""
    if packed and (total := sum(_added_tokens(continuations))) > budget:
        # Even batches: a small last one would read every weight for little work.
        budget = min(budget, math.ceil(1.2 * total / math.ceil(total / budget)))
    batches = []
    start = computed = longest = 0
    for index, (each, added) in enumerate(zip(continuations, _added_tokens(continuations), strict=True)):
        length = len(each.prompt) + len(each.tokens)
        longest = max(longest, length)
        computed = computed + added if packed else longest * (index - start + 1)
        if computed > budget and index > start:
            batches.append(slice(start, index))
            start, computed, longest = index, length, length
    return [*batches, slice(start, len(continuations))] if continuations else []


def share_of(continuations: Sequence[Continuation], rank: int, ranks: int) -> list[int]:
    """One process's part: a consecutive run, so that groups stay together, of about equal tokens."""
    costs = _added_tokens(continuations)
    share, done, total = [], 0, sum(costs)
    for index, cost in enumerate(costs):
        if int((done + cost / 2) * ranks / total) == rank:
            share.append(index)
        done += cost
    return share


def _added_tokens(continuations: Sequence[Continuation]) -> list[int]:
    previous_prompts = [[], *(each.prompt for each in continuations)]
    return [
        len(each.prompt) - shared_length(previous, each.prompt) + len(each.tokens)
        for previous, each in zip(previous_prompts, continuations, strict=False)
    ]
