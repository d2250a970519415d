"""The online loop: sample groups, score them, and hand them to an algorithm's `update`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from classic.core.kl import k3
from classic.runtime.loop import Outcome
from classic.runtime.terminal import say
from rlhf.algorithms.base import Data, Inputs, ModelTrainer
from rlhf.config import OnlineConfig
from rlhf.data.intake import load_tables
from rlhf.data.order import shuffled_rows
from rlhf.learner import Cluster
from rlhf.model.chat import Codec, which_fit
from rlhf.model.loading import load_config
from rlhf.model.network import context_length
from rlhf.model.policy import Policy
from rlhf.rewards.mix import RewardMix, mean
from rlhf.rollout.collector import Collector, Group, Sample, summarise

LOGGED_GROUPS = 4


@dataclass(frozen=True)
class OnlineJob:
    """A run's inputs, loaded."""

    cluster: Cluster
    data: Data
    rewards: RewardMix
    judge: RewardMix | None
    policy: Policy

    @classmethod
    def load(cls, config: OnlineConfig, cluster: Cluster, inputs: Inputs) -> "OnlineJob":
        """The model's weights come last, after all that could be wrong with the rest has been looked for."""
        rewards = RewardMix(inputs.get("reward", config.reward), config)
        judge = RewardMix(inputs.get("judge", config.judge), config) if config.judge or "judge" in inputs else None
        train, held_out = load_tables(config, "prompts", inputs.get("data"), inputs.get("eval_data"))
        rewards.check(chain(train, held_out))
        if judge and held_out:
            judge.check(held_out)

        source = inputs.get("model", config.model)
        codec = Codec.of(config, source, inputs.get("tokenizer"))
        context = context_length(load_config(source))
        # `codec.prompt` refuses a prompt that is too long, and this is better found now than hours in.
        all(which_fit(chain(train, held_out), lambda each: len(codec.prompt(each, context)), context - 1))
        return cls(cluster, Data(train, held_out), rewards, judge, Policy(source, codec, config, cluster))


class OnlineTrainer(ModelTrainer):
    shown = ("reward", "kl", "finished", "length")
    config: OnlineConfig

    def __init__(self, config: OnlineConfig, job: OnlineJob, *others: nn.Module) -> None:
        self.policy, self.rewards = job.policy, job.rewards
        super().__init__(config, job.cluster, job.data, job.policy.network, *others)
        self.collector = Collector(
            self.network, job.policy.codec, job.rewards, job.judge, job.cluster, config.max_new_tokens
        )
        self.last_step = self.annealing_steps = self.rewards.state.max_steps = config.steps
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
        if all(sample.score.total is None for sample in samples):
            say(f"No completion of step {self.step + 1} has a reward, so there is nothing to learn from it.")
        logged = self.cluster.gather(self.rewards.logged())
        figures = {
            **{name: mean(each.get(name) for each in logged) for share in logged for name in share},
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

    def sampler_logprobs(self, samples: Sequence[Sample]) -> Tensor:
        logprobs = [each for sample in samples for each in sample.sampler_logprobs]
        return torch.tensor(logprobs, device=self.network.device)

    def finish_update(self, sums: dict[str, float], sampler_gap: float) -> dict[str, Any]:
        """Take the optimiser's step, and add this process's figures to the others'."""
        all_sums, gaps = zip(*self.cluster.gather((sums, sampler_gap)), strict=True)
        totals = {name: sum(each[name] for each in all_sums) for name in sums}
        return totals | {"grad_norm": self.descend(), "sampler_gap": max(gaps)}

    def measure_kl(self, samples: Sequence[Sample], temperature: float) -> float:
        """KL(policy‖reference) a token, from samples of the policy as it stands."""
        total = 0.0
        for batch in self.my_batches([[sample.continuation] for sample in samples]):
            members = [samples[index] for index in batch]
            reference = self.policy.reference_logprobs([each.continuation for each in members], temperature)
            total += k3(self.sampler_logprobs(members), reference).sum().item()
        return sum(self.cluster.gather(total)) / sum(len(sample.reply.tokens) for sample in samples)

    def evaluate(self) -> Outcome:
        if not (examples := list(self.data.held_out)):
            return Outcome({})
        self.rewards.state.global_step, temperature = self.step, self.config.eval_temperature
        # The same draws every time, so that two evaluations differ only by the model.
        groups = self.collector.collect(examples, [(index,) for index in range(len(examples))], 1, temperature)
        samples = [sample for (sample,) in groups]
        outcome = self.collector.assess(samples)
        if temperature:  # greedy replies are not samples of the policy, and say nothing of its KL
            outcome.figures["kl"] = self.measure_kl(samples, temperature)
        return outcome

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"prompts_used": self.prompts_used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.prompts_used = state["prompts_used"]

    def export(self, folder: Path) -> None:
        self.policy.export(folder)


def combine_updates(updates: list[dict[str, Any]]) -> dict[str, Any]:
    """A rollout's figures: the mean loss and norm, and the rest from before the weights moved."""
    return updates[0] | {name: mean(update[name] for update in updates) for name in ("loss", "grad_norm")}
