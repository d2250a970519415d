"""From examples to scored trajectories, with the work shared among the processes."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from classic.runtime.logging.stopwatch import Stopwatch
from classic.runtime.run.trainer import Rows
from classic.runtime.system.seeding import seeded
from rlhf.data.example import Example
from rlhf.distributed.processes import Distributed
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.replies import ReplyReader
from rlhf.model.memory import within_memory
from rlhf.model.network import Network
from rlhf.model.policy import stop_tokens
from rlhf.rewards.mix import RewardMix
from rlhf.rollout.engine.sampler import LocalSampler, most_rows
from rlhf.rollout.sampling import Request, Sampler
from rlhf.types import Completion, Group, Trajectory

LEAST_ROOM_TO_FINISH = 512


@dataclass
class Collector:
    network: Network
    chat_format: ChatFormat
    rewards: RewardMix
    judge: RewardMix | None
    distributed: Distributed
    max_new_tokens: int
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    max_rows: int | None = None
    """The most completions to decode at a time. It is set once decoding has run out of memory."""

    def __post_init__(self) -> None:
        self.sampler, self.reader = LocalSampler(self.network), ReplyReader(self.chat_format)

    def collect(
        self, examples: Sequence[Example], seeds: Sequence[tuple[int, ...]], group_size: int, temperature: float
    ) -> list[Group]:
        """Sample and score a group for each example. Every process gets all of the groups."""
        context = self.network.context_length
        requests = [
            Request.within(context, self.chat_format.prompt(example, context), self.max_new_tokens, seed)
            for example, seed in zip(examples, seeds, strict=True)
        ]
        # Prompts are dealt out longest first, so that each process gets about as many tokens.
        order = sorted(range(len(examples)), key=lambda index: -len(requests[index].prompt))
        mine = sorted(order[self.distributed.rank :: self.distributed.size])
        sampled = self._sample([requests[index] for index in mine], group_size, temperature)
        attempts = [(examples[index], each) for index, group in zip(mine, sampled, strict=True) for each in group]
        trajectories = self.score(self._read(attempts), seeds[0])
        groups = {index: trajectories[at * group_size : (at + 1) * group_size] for at, index in enumerate(mine)}
        everyones = ChainMap(*self.distributed.gather(groups))
        return [everyones[index] for index in range(len(examples))]

    def _sample(self, requests: list[Request], group_size: int, temperature: float) -> list[list[Completion]]:
        stops = stop_tokens(self.network, self.chat_format.tokenizer)
        return self.with_sampler(
            lambda sampler: sampler.generate(requests, group_size, temperature, stops, self.max_rows),
            len(requests) * group_size,
        )

    def with_sampler[T](self, work: Callable[[Sampler], T], completions: int) -> T:
        """If memory runs out, the work is done again with a lower `max_rows`."""

        def halve_rows() -> str | None:
            rows = min(self.max_rows or most_rows(self.network), completions)
            self.max_rows = rows // 2
            return f"{self.max_rows} replies decoded at a time" if self.max_rows else None

        with self.stopwatch("sampling"), self.network.for_rollout() as network:
            # A sharded network is whole only for this rollout, so nothing of it can be kept.
            sampler = self.sampler if network is self.network else LocalSampler(network)
            return within_memory(
                lambda: work(sampler),
                halve_rows,
                "Even one reply at a time does not fit. Lower --max-new-tokens, or shorten the prompts.",
            )

    def _read(self, attempts: Sequence[tuple[Example, Completion]]) -> list[Trajectory]:
        return [Trajectory(example, [each], [self.reader.message(each)]) for example, each in attempts]

    def score(self, trajectories: Sequence[Trajectory], seed: tuple[int, ...]) -> list[Trajectory]:
        # With a seed, a reward that draws random numbers draws the same ones after a resume.
        with self.distributed.failing_together(), seeded(*seed, self.distributed.rank), self.stopwatch("rewards"):
            return self.rewards.score(trajectories)

    def assess(self, trajectories: Sequence[Trajectory]) -> list[dict[str, Any]]:
        """An evaluation's row for each, with the metrics that only held-out prompts get, and any judge's score."""
        rows = [each.as_row() | self.rewards.metrics(each) for each in trajectories]
        if self.judge:
            with self.distributed.failing_together(), seeded(self.distributed.rank):
                judged = self.judge.score(trajectories[self.distributed.rank :: self.distributed.size])
            for row, each in zip(rows, self.distributed.interleave(judged), strict=True):
                metrics = self.judge.metrics(each)
                if "too_long_to_score" in metrics:
                    row["too_long_to_score"] = metrics.pop("too_long_to_score") or row.get("too_long_to_score", False)
                row |= {"judge": each.reward} | {f"judge_{name}": value for name, value in metrics.items()}
        return [row | {"completion_ids": each.tokens} for row, each in zip(rows, trajectories, strict=True)]

    def assess_again(self, examples: Sequence[Example], rows: Rows, temperature: float, *, with_room: bool) -> Rows:
        """Score the replies of an earlier `assess` again, if asked after letting them go on for longer."""
        context, mine = self.network.context_length, slice(self.distributed.rank, None, self.distributed.size)
        completions = [
            Completion(self.chat_format.prompt(example, context), [*row["completion_ids"]], [], row["finished"])
            for example, row in zip(examples[mine], rows[mine], strict=True)
        ]
        if with_room:
            room = max(self.max_new_tokens, LEAST_ROOM_TO_FINISH)
            starts = [each for each in completions if len(each) < context]
            requests = [Request.within(context, each.prompt + each.tokens, room, (*each.tokens,)) for each in starts]
            for start, (rest,) in zip(starts, self._sample(requests, 1, temperature), strict=True):
                # Drop the stop token and leave `finished` false, since the reply did exceed the original limit.
                start.tokens += rest.tokens[: len(rest.tokens) - rest.finished]
        scored = self.score(self._read([*zip(examples[mine], completions, strict=True)]), (0,))
        return self.assess(self.distributed.interleave(scored))
