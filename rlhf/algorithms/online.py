"""The online loop: sample groups, score them, and hand them to an algorithm's `update`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedTokenizerBase

from classic.runtime.loop import Outcome
from rlhf.algorithms.base import Data, ModelTrainer
from rlhf.config import OnlineConfig
from rlhf.data.intake import load_tables
from rlhf.data.order import shuffled_rows
from rlhf.data.sources import DataSource
from rlhf.learner import Cluster
from rlhf.model.chat import Codec
from rlhf.model.loading import ModelSource, load_config, load_tokenizer
from rlhf.model.network import context_length
from rlhf.model.policy import Policy
from rlhf.rewards.mix import RewardMix, RewardSource
from rlhf.rollout.collector import Collector, Group, summarise

LOGGED_GROUPS = 4


@dataclass(frozen=True)
class OnlineJob:
    """A run's inputs, loaded."""

    cluster: Cluster
    data: Data
    rewards: RewardMix
    policy: Policy

    @classmethod
    def load(
        cls,
        config: OnlineConfig,
        cluster: Cluster,
        model: ModelSource | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        data: DataSource | None = None,
        eval_data: DataSource | None = None,
        reward: RewardSource | Sequence[RewardSource] | None = None,
    ) -> "OnlineJob":
        """The model's weights come last, after all that could be wrong with the rest has been looked for."""
        rewards = RewardMix(config.reward if reward is None else reward)
        train, held_out = load_tables(config, "prompts", data, eval_data)
        rewards.check(chain(train, held_out))
        source = config.model if model is None else model
        codec = Codec(tokenizer or load_tokenizer(source), config.raw_text)
        codec.check_prompts(chain(train, held_out), context_length(load_config(source)))
        policy = Policy(source, codec, config, cluster.device, cluster.dtype)
        return cls(cluster, Data(train, held_out), rewards, policy)


class OnlineTrainer(ModelTrainer):
    shown = ("reward", "kl", "finished", "length")
    config: OnlineConfig

    def __init__(self, config: OnlineConfig, job: OnlineJob, *others: nn.Module) -> None:
        self.policy, self.rewards = job.policy, job.rewards
        super().__init__(config, job.cluster, job.data, job.policy.network, *others)
        self.collector = Collector(self.network, job.policy.codec, job.rewards, job.cluster, config.max_new_tokens)
        self.last_step = self.rewards.state.max_steps = config.steps
        self.prompts_used = 0

    @abstractmethod
    def update(self, groups: list[Group]) -> dict[str, Any]:
        """Learn from a rollout, and return figures for the log."""

    def rollout(self) -> list[Group]:
        config, first = self.config, self.prompts_used
        self.prompts_used += config.prompts_per_step
        rows = shuffled_rows(len(self.data.train), config.seed, first, config.prompts_per_step)
        seeds = [(config.seed, number, 1) for number in range(first, self.prompts_used)]
        examples = [self.data.train[row] for row in rows]
        return self.collector.collect(examples, seeds, config.group_size, config.temperature)

    def advance(self) -> Outcome:
        self.rewards.state.global_step = self.step
        groups = self.rollout()
        samples = list(chain.from_iterable(groups))
        tokens = sum(len(sample.reply.tokens) for sample in samples)
        figures = {
            **self.rewards.logged(),
            **summarise(samples),
            "completion_tokens": tokens,
            # The mean surprise of a model's own samples estimates its entropy, at no cost.
            "entropy": -sum(sum(sample.sampler_logprobs) for sample in samples) / tokens,
            **self.update(groups),
        }
        self.step += 1
        shown = enumerate(groups[:LOGGED_GROUPS])
        return Outcome(figures, [{"group": index, **each.as_row()} for index, group in shown for each in group])

    def minibatches(self, count: int) -> Iterator[list[int]]:
        """Indices for each update. Every pass uses the same runs, which keep groups together, in a new order."""
        parts = np.array_split(np.arange(count), min(self.config.minibatches, max(count, 1)))
        random = np.random.default_rng([self.config.seed, self.step, 2])
        for _ in range(self.config.passes):
            for index in random.permutation(len(parts)):
                yield parts[index].tolist()

    def evaluate(self) -> Outcome:
        self.rewards.state.global_step = self.step
        return self.collector.evaluate(list(self.data.held_out), self.config.eval_temperature)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"prompts_used": self.prompts_used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.prompts_used = state["prompts_used"]

    def export(self, folder: Path) -> None:
        self.policy.export(folder)
