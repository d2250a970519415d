"""From examples to scored groups, with the work shared among the processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from classic.runtime.loop import Outcome
from rlhf.data.example import Example
from rlhf.group import Continuation
from rlhf.learner import Cluster
from rlhf.model.chat import Codec
from rlhf.model.network import Network
from rlhf.model.policy import stop_tokens
from rlhf.rewards.base import Reply
from rlhf.rewards.mix import RewardMix, Score, mean, mean_scores
from rlhf.rollout.engine import generate
from rlhf.rollout.sampling import Request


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
            "completion": self.reply.text,
            **mean_scores([self.score]),
            "finished": self.reply.finished,
            "tokens": len(self.reply.tokens),
        }


Group = list[Sample]


@dataclass
class Collector:
    network: Network
    codec: Codec
    rewards: RewardMix
    judge: RewardMix | None
    cluster: Cluster
    max_new_tokens: int

    def collect(
        self,
        examples: Sequence[Example],
        seeds: Sequence[tuple[int, ...]],
        group_size: int,
        temperature: float,
    ) -> list[Group]:
        """A scored group for each example. Every process gets them all."""
        mine = slice(self.cluster.rank, None, self.cluster.size)
        requests = [self._request(example, seed) for example, seed in zip(examples[mine], seeds[mine], strict=True)]
        stops = stop_tokens(self.network, self.codec.tokenizer)
        groups = generate(self.network, requests, group_size, temperature, stops)

        members = [
            (example, request, completion)
            for example, request, group in zip(examples[mine], requests, groups, strict=True)
            for completion in group
        ]
        replies = [
            Reply(
                example,
                self.codec.decode(each.tokens[: len(each.tokens) - each.finished]),
                each.tokens,
                each.finished,
            )
            for example, _, each in members
        ]
        samples = [
            Sample(reply, Continuation(request.prompt, completion.tokens), completion.logprobs, score)
            for (_, request, completion), reply, score in zip(
                members, replies, self.rewards.score(replies), strict=True
            )
        ]
        return self.cluster.interleave([samples[at : at + group_size] for at in range(0, len(samples), group_size)])

    def assess(self, samples: Sequence[Sample]) -> Outcome:
        """Held-out figures and rows, with the judge's opinion if there is one."""
        measures = [self.rewards.measures(sample.reply, sample.score) for sample in samples]
        if self.judge:
            mine = [sample.reply for sample in samples[self.cluster.rank :: self.cluster.size]]
            verdicts = self.cluster.interleave(self.judge.score(mine))
            for each, sample, score in zip(measures, samples, verdicts, strict=True):
                judged = self.judge.measures(sample.reply, score)
                each.update({"judge": score.total}, **{f"judge_{name}": value for name, value in judged.items()})
        figures = {name: mean(each[name] for each in measures) for name in measures[0]}
        rows = [sample.as_row() | each for sample, each in zip(samples, measures, strict=True)]
        return Outcome(figures | summarise(samples) | {"rows": len(samples)}, rows)

    def _request(self, example: Example, seed: tuple[int, ...]) -> Request:
        prompt = self.codec.prompt(example, self.network.context_length)
        return Request(prompt, min(self.max_new_tokens, self.network.context_length - len(prompt)), seed)


def summarise(samples: Sequence[Sample]) -> dict[str, float | None]:
    return {
        **mean_scores([sample.score for sample in samples]),
        "finished": mean(sample.reply.finished for sample in samples),
        "length": mean(len(sample.reply.tokens) for sample in samples),
    }
