"""Who is decoded when. Plain Python, with no tensors."""

import heapq
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from rlhf.rollout.sampling import Request
from rlhf.types import Completion, Tokens

Job = tuple[Request, list[Completion]]
"""A request, with the group of completions that is to be filled in for it."""


@dataclass
class Stream:
    """A completion under way."""

    request: Request
    completion: Completion
    uniforms: np.ndarray
    slot: int
    """Where the store keeps its prompt."""
    member: int
    """Its place in its group."""

    @property
    def is_done(self) -> bool:
        return self.completion.finished or len(self.completion.tokens) == self.request.max_new_tokens


class Scheduler:
    """Keeps up to `max_rows` streams running, in rows 0, 1, 2… with no gaps, over `slots` prompts."""

    def __init__(self, stops: Collection[int], max_rows: int, slots: int) -> None:
        self.running: list[Stream] = []
        self._stops = frozenset(stops)
        self._max_rows = max_rows
        self._waiting: deque[Job] = deque()
        self._prefilled: deque[Stream] = deque()
        self._free_slots = list(range(slots))
        self._unfinished: Counter[int] = Counter()

    def add(self, jobs: Sequence[Job]) -> None:
        # Prompts of similar length run together, since attention is padded to the longest one that is running.
        self._waiting += sorted(jobs, key=lambda job: -len(job[0].prompt))

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._prefilled or self.running)

    def admit(self) -> list[list[Stream]]:
        """The groups to prefill now: none until a row would stand empty, then all that have a slot."""
        admitted: list[list[Stream]] = []
        if len(self.running) + len(self._prefilled) >= self._max_rows:
            return admitted
        while self._waiting and self._free_slots:
            request, group = self._waiting.popleft()
            slot, uniforms = heapq.heappop(self._free_slots), request.uniforms(len(group))
            self._unfinished[slot] = len(group)
            admitted.append([Stream(request, each, uniforms[i], slot, i) for i, each in enumerate(group)])
        return admitted

    def record(self, streams: Sequence[Stream], tokens: Sequence[Tokens], logprobs: Sequence[list[float]]) -> None:
        """Add tokens to each stream, up to where it ends, and free the slot of a prompt whose group is done."""
        for stream, drawn, scores in zip(streams, tokens, logprobs, strict=True):
            completion = stream.completion
            is_new, count = not completion.tokens, stream.request.max_new_tokens - len(completion.tokens)
            if not self._stops.isdisjoint(drawn[:count]):
                count = 1 + next(place for place, token in enumerate(drawn) if token in self._stops)
                completion.finished = True
            completion.tokens += drawn[:count]
            completion.logprobs += scores[:count]
            if stream.is_done:
                self._unfinished[stream.slot] -= 1
                if not self._unfinished[stream.slot]:
                    heapq.heappush(self._free_slots, stream.slot)
            elif is_new:
                self._prefilled.append(stream)

    def refill(self) -> list[tuple[int, int]]:
        """Give the rows of finished streams to waiting ones, or close the gaps. Returns (from, to) moves."""
        running, moves = self.running, []
        for row, stream in enumerate(running):
            if stream.is_done and self._prefilled:
                running[row] = self._prefilled.popleft()
        count = sum(not stream.is_done for stream in running)
        gaps = (row for row in range(count) if running[row].is_done)
        for row in range(count, len(running)):
            if not running[row].is_done:
                moves.append((row, gap := next(gaps)))
                running[gap] = running[row]
        del running[count:]
        while self._prefilled and len(running) < self._max_rows:
            running.append(self._prefilled.popleft())
        return moves
