"""From examples to scored groups, with the work shared among the processes."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from classic.runtime.seeding import seeded
from classic.runtime.stopwatch import Stopwatch
from rlhf.cluster import Cluster
from rlhf.data.example import Example, text_of
from rlhf.group import Continuation
from rlhf.model.chat import Codec
from rlhf.model.memory import within_memory
from rlhf.model.network import Network
from rlhf.model.policy import stop_tokens
from rlhf.model.replies import ReplyReader
from rlhf.rewards.base import Reply
from rlhf.rewards.mix import RewardMix, Score
from rlhf.rollout.engine import Engine, most_rows
from rlhf.rollout.sampling import Completion, Request


@dataclass(frozen=True)
class Sample:
    """A completion, with all that is known of it before the update."""

    reply: Reply
    continuation: Continuation
    sampler_logprobs: list[float]
    score: Score

    def as_row(self) -> dict[str, Any]:
        return {
            "prompt": self.reply.example.given_prompt,
            "completion": text_of(self.reply.messages),
            **self.score.figures(),
            "finished": self.reply.finished,
            "tokens": len(self.reply.tokens),
        }


Group = list[Sample]


def sampler_logprobs(samples: Sequence[Sample]) -> Tensor:
    """→ [N]."""
    return torch.tensor([each for sample in samples for each in sample.sampler_logprobs])


@dataclass
class Collector:
    network: Network
    codec: Codec
    rewards: RewardMix
    judge: RewardMix | None
    cluster: Cluster
    max_new_tokens: int
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    max_rows: int | None = None
    """Set once decoding has run out of memory."""

    def __post_init__(self) -> None:
        self.engine, self.reader = Engine(self.network), ReplyReader(self.codec)

    def collect(
        self,
        examples: Sequence[Example],
        seeds: Sequence[tuple[int, ...]],
        group_size: int,
        temperature: float,
    ) -> list[Group]:
        """A scored group for each example. Every process gets them all."""
        everyone = [self._request(example, seed) for example, seed in zip(examples, seeds, strict=True)]
        # Dealt out longest first, so that each process gets about as many tokens.
        order = sorted(range(len(examples)), key=lambda index: -len(everyone[index].prompt))
        mine = sorted(order[self.cluster.rank :: self.cluster.size])
        requests = [everyone[index] for index in mine]
        groups = self._generate(requests, group_size, temperature)

        members = [
            (examples[index], everyone[index], completion)
            for index, group in zip(mine, groups, strict=True)
            for completion in group
        ]
        replies = [
            Reply(
                example, [self.reader.message(request.prompt, each.tokens, each.finished)], each.tokens, each.finished
            )
            for example, request, each in members
        ]
        # A reward that draws random numbers draws the same ones after a resume.
        with seeded(*seeds[0], self.cluster.rank), self.stopwatch("rewards"):
            scores = self.rewards.score(replies)
        samples = [
            Sample(reply, Continuation(request.prompt, completion.tokens), completion.logprobs, score)
            for (_, request, completion), reply, score in zip(members, replies, scores, strict=True)
        ]
        found = {index: samples[at * group_size : (at + 1) * group_size] for at, index in enumerate(mine)}
        by_index = ChainMap(*self.cluster.gather(found))
        return [by_index[index] for index in range(len(examples))]

    def _generate(self, requests: list[Request], group_size: int, temperature: float) -> list[list[Completion]]:
        stops = stop_tokens(self.network, self.codec.tokenizer)

        def halve_rows() -> str | None:
            rows = min(self.max_rows or most_rows(self.network), len(requests) * group_size)
            self.max_rows = rows // 2
            return f"{self.max_rows} replies decoded at a time" if self.max_rows else None

        with self.stopwatch("sampling"), self.network.for_rollout() as network:
            # A sharded network is whole only for this rollout, so nothing of it can be kept.
            engine = self.engine if network is self.network else Engine(network)
            return within_memory(
                lambda: engine.generate(requests, group_size, temperature, stops, self.max_rows),
                halve_rows,
                "Even one reply at a time does not fit. Lower --max-new-tokens, or shorten the prompts.",
            )

    def assess(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """A row for each, with what is measured only on held-out prompts, and the judge's opinion if there is one."""
        rows = [sample.as_row() | self.rewards.measures(sample.reply, sample.score) for sample in samples]
        if self.judge:
            mine = [sample.reply for sample in samples[self.cluster.rank :: self.cluster.size]]
            with seeded(self.cluster.rank):
                opinions = self.cluster.interleave(self.judge.score(mine))
            for row, sample, score in zip(rows, samples, opinions, strict=True):
                judged = self.judge.measures(sample.reply, score)
                row.update({"judge": score.total}, **{f"judge_{name}": value for name, value in judged.items()})
        return rows

    def _request(self, example: Example, seed: tuple[int, ...]) -> Request:
        prompt = self.codec.prompt(example, self.network.context_length)
        return Request.within(self.network.context_length, prompt, self.max_new_tokens, seed)
