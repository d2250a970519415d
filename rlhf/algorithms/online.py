"""The online loop: sample groups, score them, and hand them to an algorithm's `update`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from classic.core.kl import k3
from classic.runtime.overrides import Overrides
from classic.runtime.terminal import say
from classic.runtime.trainer import Line, Outcome, Rows
from classic.runtime.verdict import Comparison
from rlhf.algorithms.base import Data, Inputs, ModelTrainer, pretrained_model
from rlhf.algorithms.concerns import online_concerns
from rlhf.cluster import Cluster
from rlhf.config import OnlineConfig
from rlhf.data.intake import load_tables
from rlhf.data.order import shuffled_rows
from rlhf.group import Continuation
from rlhf.model.chat import Codec
from rlhf.model.coverage import cover
from rlhf.model.network import Network, context_length
from rlhf.model.policy import Policy
from rlhf.model.views import ROLLOUT, check_prompts_fit
from rlhf.rewards.mix import RewardMix, mean, reward_and_judge
from rlhf.rollout.assessment import DECIDING, compare_replies, figures_of
from rlhf.rollout.collector import Collector, Group, Sample

LOGGED_GROUPS = 4


@dataclass(frozen=True)
class OnlineJob:
    """A run's inputs, loaded."""

    cluster: Cluster
    data: Data
    rewards: RewardMix
    judge: RewardMix | None
    overrides: Overrides
    policy: Policy

    @classmethod
    def load(cls, config: OnlineConfig, cluster: Cluster, inputs: Inputs) -> "OnlineJob":
        """The model's weights come last, after all that could be wrong with the rest has been looked for."""
        rewards, judge = reward_and_judge(config, inputs)
        train, held_out = load_tables(config, "prompts", inputs.get("data"), inputs.get("eval_data"))
        rewards.check(chain(train, held_out))
        if judge and held_out:
            judge.check(held_out)

        pretrained = pretrained_model(config, inputs)
        codec = Codec.of(config, pretrained, inputs.get("tokenizer"))
        codec, (train, held_out) = cover(codec, ROLLOUT, train, held_out)
        check_prompts_fit(chain(train, held_out), codec, context_length(pretrained.config))
        overrides = Overrides(inputs.get("advantages"), inputs.get("policy_loss"))
        policy = Policy(pretrained, codec, config, cluster)
        return cls(cluster, Data(train, held_out), rewards, judge, overrides, policy)


class OnlineTrainer(ModelTrainer):
    shown = ("reward", "kl", "finished", "length")
    goals = DECIDING
    config: OnlineConfig
    overridable: tuple[str, ...]

    def __init__(self, config: OnlineConfig, job: OnlineJob, *others: Network | nn.Module) -> None:
        self.policy, self.rewards, self.overrides = job.policy, job.rewards, job.overrides
        super().__init__(config, job.cluster, job.data, job.policy.codec, job.policy.network, *others)
        self.collector = Collector(
            self.network, job.policy.codec, job.rewards, job.judge, job.cluster, config.max_new_tokens, self.stopwatch
        )
        self.dispatcher.free_memory = self.collector.engine.stop_keeping
        self.last_step = self.annealing_steps = self.rewards.state.max_steps = config.steps
        self.setup |= job.overrides.checked(type(self).__name__.lower(), self.overridable)
        if any(each and each.writes_the_date for each in (job.rewards, job.judge)):
            self.setup["template_date"] = self.codec.date.isoformat()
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
        totals = np.array([sample.score.total for sample in samples if sample.score.total is not None])
        if not len(totals):
            say(f"No completion of step {self.step + 1} has a reward, so there is nothing to learn from it.")
        logged = self.cluster.gather(self.rewards.logged())
        figures = {
            **{name: mean(each.get(name) for each in logged) for share in logged for name in share},
            **figures_of([sample.as_row() for sample in samples]),
            "reward_std": float(np.std(totals - totals[0])) if len(totals) else None,  # exactly 0 if all are equal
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

    @torch.no_grad()
    def per_token(self, samples: Sequence[Sample], measure: Callable[[list[Continuation]], Tensor]) -> Tensor:
        """A measure of every sampled token, without gradients. → [N, ...]."""
        texts = [sample.continuation for sample in samples]
        return self.dispatcher.run([[text] for text in texts], lambda batch: {"found": measure(texts[batch])})["found"]

    def reference_logprobs(self, samples: Sequence[Sample], temperature: float) -> Tensor:
        """→ [N]."""
        with self.stopwatch("reference"):
            return self.per_token(samples, lambda texts: self.policy.reference_logprobs(texts, temperature))

    def measure_kl(self, samples: Sequence[Sample], temperature: float) -> float:
        """KL(policy‖reference) per token, from samples of the policy as it stands.

        The sampler's log-probs would add its rounding. These round as the reference's do, so the KL starts at 0.
        """
        current = self.per_token(samples, lambda texts: self.network.logprobs(texts, temperature))
        return k3(current, self.reference_logprobs(samples, temperature)).mean().item()

    def concerns(self, recent: Sequence[Line]) -> dict[str, str]:
        return online_concerns(recent, self.config.max_new_tokens)

    def evaluate(self) -> Outcome:
        if not (examples := list(self.data.held_out)):
            return Outcome({})
        self.rewards.state.global_step, temperature = 0, self.config.eval_temperature
        # The same draws and the same point in a reward's schedule, so that two evaluations differ only by the model.
        groups = self.collector.collect(examples, [(index,) for index in range(len(examples))], 1, temperature)
        samples = [sample for (sample,) in groups]
        rows = self.collector.assess(samples)
        outcome = Outcome(figures_of(rows) | {"rows": len(rows)}, rows)
        if temperature:  # greedy replies are not samples of the policy, and say nothing of its KL
            outcome.figures["kl"] = self.measure_kl(samples, temperature)
        return outcome

    def compare(self, before: Rows, after: Rows) -> list[Comparison]:
        return compare_replies(before, after, self.data.held_out.prompt_keys)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"prompts_used": self.prompts_used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.prompts_used = state["prompts_used"]


def largest_gap(current: Tensor, sampler: Tensor) -> float:
    return (current - sampler).abs().max().item() if len(current) else 0.0


def combine_updates(updates: list[dict[str, Any]]) -> dict[str, Any]:
    """A rollout's figures: the mean loss and norm, and the rest from before the weights moved."""
    return updates[0] | {name: mean(update[name] for update in updates) for name in ("loss", "grad_norm")}
