"""From examples to scored groups, with the work shared among the processes."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from classic.runtime.logging.stopwatch import Stopwatch
from classic.runtime.run.trainer import Rows
from classic.runtime.system.seeding import seeded
from rlhf.data.example import Example, text_of
from rlhf.distributed.processes import Distributed
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.replies import ReplyReader
from rlhf.model.memory import within_memory
from rlhf.model.network import Network
from rlhf.model.policy import stop_tokens
from rlhf.rewards.base import Reply
from rlhf.rewards.mix import RewardMix, Score
from rlhf.rollout.engine.sampler import LocalSampler, most_rows
from rlhf.rollout.sampling import Completion, Request
from rlhf.types import Continuation, Tokens

_LEAST_ROOM_TO_FINISH = 512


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
            **self.score.metrics(),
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
    chat_format: ChatFormat
    rewards: RewardMix
    judge: RewardMix | None
    distributed: Distributed
    max_new_tokens: int
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    max_rows: int | None = None
    """Set once decoding has run out of memory."""

    def __post_init__(self) -> None:
        self.sampler, self.reader = LocalSampler(self.network), ReplyReader(self.chat_format)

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
        mine = sorted(order[self.distributed.rank :: self.distributed.size])
        groups = self._generate([everyone[index] for index in mine], group_size, temperature)
        members = [
            (examples[index], everyone[index].prompt, completion)
            for index, group in zip(mine, groups, strict=True)
            for completion in group
        ]
        samples = self._scored(members, seeds[0])
        found = {index: samples[at * group_size : (at + 1) * group_size] for at, index in enumerate(mine)}
        by_index = ChainMap(*self.distributed.gather(found))
        return [by_index[index] for index in range(len(examples))]

    def assess_again(self, examples: Sequence[Example], rows: Rows, finish_at: float | None = None) -> Rows:
        """Score the replies of an earlier `assess` anew. Given a temperature, first go on with them, with more room."""
        context, mine = self.network.context_length, slice(self.distributed.rank, None, self.distributed.size)
        members = [
            (
                example,
                self.chat_format.prompt(example, context),
                Completion([*row["completion_ids"]], [], row["finished"]),
            )
            for example, row in zip(examples[mine], rows[mine], strict=True)
        ]
        if finish_at is not None:
            room = max(self.max_new_tokens, _LEAST_ROOM_TO_FINISH)
            can_go_on = [
                (prompt + each.tokens, each) for _, prompt, each in members if len(prompt + each.tokens) < context
            ]
            requests = [Request.within(context, tokens, room, tuple(tokens[-16:])) for tokens, _ in can_go_on]
            for (_, start), (rest,) in zip(can_go_on, self._generate(requests, 1, finish_at), strict=True):
                # It still did not finish inside the limit, which is what the `finished` reward is for.
                start.tokens += rest.tokens[: len(rest.tokens) - rest.finished]
        return self.assess(self.distributed.interleave(self._scored(members, (0,))))

    def _scored(self, members: Sequence[tuple[Example, Tokens, Completion]], seed: tuple[int, ...]) -> list[Sample]:
        replies = [
            Reply(example, [self.reader.message(prompt, each.tokens, each.finished)], each.tokens, each.finished)
            for example, prompt, each in members
        ]
        # A reward that draws random numbers draws the same ones after a resume.
        with self.distributed.failing_together(), seeded(*seed, self.distributed.rank), self.stopwatch("rewards"):
            scores = self.rewards.score(replies)
        return [
            Sample(reply, Continuation(prompt, completion.tokens), completion.logprobs, score)
            for (_, prompt, completion), reply, score in zip(members, replies, scores, strict=True)
        ]

    def _generate(self, requests: list[Request], group_size: int, temperature: float) -> list[list[Completion]]:
        stops = stop_tokens(self.network, self.chat_format.tokenizer)

        def halve_rows() -> str | None:
            rows = min(self.max_rows or most_rows(self.network), len(requests) * group_size)
            self.max_rows = rows // 2
            return f"{self.max_rows} replies decoded at a time" if self.max_rows else None

        with self.stopwatch("sampling"), self.network.for_rollout() as network:
            # A sharded network is whole only for this rollout, so nothing of it can be kept.
            sampler = self.sampler if network is self.network else LocalSampler(network)
            return within_memory(
                lambda: sampler.generate(requests, group_size, temperature, stops, self.max_rows),
                halve_rows,
                "Even one reply at a time does not fit. Lower --max-new-tokens, or shorten the prompts.",
            )

    def assess(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """A row for each, with what is measured only on held-out prompts, and the judge's opinion if there is one."""
        rows = [sample.as_row() | self.rewards.measures(sample.reply, sample.score) for sample in samples]
        for row, sample in zip(rows, samples, strict=True) if self.rewards.models else ():
            row["too_long_to_score"] = self.rewards.is_unread(sample.score)
        if self.judge:
            mine = [sample.reply for sample in samples[self.distributed.rank :: self.distributed.size]]
            with self.distributed.failing_together(), seeded(self.distributed.rank):
                opinions = self.judge.score(mine)
            for row, sample, score in zip(rows, samples, self.distributed.interleave(opinions), strict=True):
                judged = self.judge.measures(sample.reply, score)
                row.update({"judge": score.total}, **{f"judge_{name}": value for name, value in judged.items()})
                if self.judge.models:
                    row["too_long_to_score"] = row.get("too_long_to_score") or self.judge.is_unread(score)
        return [row | {"completion_ids": sample.reply.tokens} for row, sample in zip(rows, samples, strict=True)]

    def _request(self, example: Example, seed: tuple[int, ...]) -> Request:
        prompt = self.chat_format.prompt(example, self.network.context_length)
        return Request.within(self.network.context_length, prompt, self.max_new_tokens, seed)
