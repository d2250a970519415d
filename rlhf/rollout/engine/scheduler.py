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


@dataclass(eq=False)
class Stream:
    """A completion under way, or an episode's latest one."""

    request: Request
    completion: Completion
    uniforms: np.ndarray
    slot: int
    """Where the store keeps its first prompt."""
    member: int
    """Its place in its group."""
    prompt_length: int
    """Of that first prompt. All later tokens are in its own row."""
    row: int | None = None
    is_released: bool = False

    @property
    def is_done(self) -> bool:
        return self.completion.finished or len(self.completion.tokens) == self.request.max_new_tokens

    @property
    def own_length(self) -> int:
        """How many tokens after the first prompt the model has read. That is all but the latest."""
        return len(self.completion) - self.prompt_length - 1


class Scheduler:
    """Gives up to `max_rows` streams a row each, over `slots` prompts, with no gaps: running ones, then paused ones."""

    def __init__(self, stops: Collection[int], max_rows: int, slots: int) -> None:
        self.running: list[Stream] = []
        self.paused: list[Stream] = []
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
        return bool(self._waiting or self._prefilled or self.running or self.paused)

    def admit(self) -> list[list[Stream]]:
        """The groups to prefill now: none until a row would stand empty, then all that have a slot."""
        admitted: list[list[Stream]] = []
        if len(self.running) + len(self.paused) + len(self._prefilled) >= self._max_rows:
            return admitted
        while self._waiting and self._free_slots:
            request, group = self._waiting.popleft()
            slot, uniforms = heapq.heappop(self._free_slots), request.uniforms(len(group))
            self._unfinished[slot] = len(group)
            length = len(request.prompt)
            admitted.append([Stream(request, each, uniforms[i], slot, i, length) for i, each in enumerate(group)])
        return admitted

    def record(self, streams: Sequence[Stream], tokens: Sequence[Tokens], logprobs: Sequence[list[float]]) -> None:
        """Add tokens to each stream, up to where it ends."""
        for stream, drawn, scores in zip(streams, tokens, logprobs, strict=True):
            completion = stream.completion
            count = stream.request.max_new_tokens - len(completion.tokens)
            if not self._stops.isdisjoint(drawn[:count]):
                count = 1 + next(place for place, token in enumerate(drawn) if token in self._stops)
                completion.finished = True
            completion.tokens += drawn[:count]
            completion.logprobs += scores[:count]
            if stream.is_done and not stream.request.may_continue:
                self.release(stream)
            elif stream.row is None:
                self._prefilled.append(stream)

    def release(self, stream: Stream) -> None:
        """Its row is free from the next `refill` on, and its prompt's slot once all of its group is released."""
        stream.is_released = True
        self._unfinished[stream.slot] -= 1
        if not self._unfinished[stream.slot]:
            heapq.heappush(self._free_slots, stream.slot)

    def refill(self) -> list[tuple[int, Stream]]:
        """Give free rows to waiting streams, and restore the order. Returns those that move, with their old rows."""
        staying = [stream for stream in self.running + self.paused if not stream.is_released]
        joining = [self._prefilled.popleft() for _ in range(min(len(self._prefilled), self._max_rows - len(staying)))]
        running = [stream for stream in joining + staying if not stream.is_done]
        paused = [stream for stream in joining + staying if stream.is_done]
        moves = _seat(running, 0) + _seat(paused, len(running))
        self.running, self.paused = (sorted(each, key=lambda stream: stream.row or 0) for each in (running, paused))
        return moves


def _seat(streams: list[Stream], first: int) -> list[tuple[int, Stream]]:
    """Give them the rows from `first` on. Those that have one of these keep it."""
    rows = range(first, first + len(streams))
    free = sorted(set(rows) - {stream.row for stream in streams})
    moves = []
    for stream, row in zip([each for each in streams if each.row is None or each.row not in rows], free, strict=True):
        if stream.row is not None:
            moves.append((stream.row, stream))
        stream.row = row
    return moves
