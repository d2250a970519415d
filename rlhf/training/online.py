"""The online loop: sample groups, score them, and hand them to an algorithm's `update`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from classic.core.kl import k3
from classic.runtime.logging.terminal import say
from classic.runtime.overrides import Overrides
from classic.runtime.run.trainer import Metrics, Outcome, Rows
from classic.runtime.verdict import Comparison
from rlhf.config import OnlineConfig
from rlhf.data.order import shuffled_rows
from rlhf.data.splits import load_tables
from rlhf.distributed.processes import Distributed
from rlhf.evaluation.assessment import compare_replies, intervals_of, metrics_of, room_given, with_room_to_finish
from rlhf.evaluation.warnings import flawed_reward_models, online_warnings
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.views import ROLLOUT, check_prompts_fit
from rlhf.model.lineage import Lineage
from rlhf.model.network import Network, context_length
from rlhf.model.policy import Policy
from rlhf.rewards.mix import RewardMix, mean, reward_and_judge
from rlhf.rollout.collector import Collector, Group, Sample
from rlhf.training.trainer import Data, Inputs, ModelTrainer, pretrained_model
from rlhf.types import Continuation

LOGGED_GROUPS = 4


@dataclass(frozen=True)
class OnlineJob:
    """A run's inputs, loaded."""

    distributed: Distributed
    data: Data
    rewards: RewardMix
    judge: RewardMix | None
    overrides: Overrides
    policy: Policy

    @classmethod
    def load(cls, config: OnlineConfig, distributed: Distributed, inputs: Inputs) -> "OnlineJob":
        """The model's weights come last, after all that could be wrong with the rest has been looked for."""
        rewards, judge = reward_and_judge(config, inputs)
        pretrained = pretrained_model(config, inputs)
        inherited = Lineage.joined([Lineage.of(pretrained), *(each.lineage for each in rewards.models)])
        seen = Lineage.joined([inherited, *(each.lineage for each in (judge.models if judge else ()))])
        train, held_out = load_tables(config, "prompts", inputs.get("data"), inputs.get("eval_data"), seen.has_seen)
        rewards.check(chain(train, held_out))
        if judge and held_out:
            judge.check(held_out)

        chat_format = ChatFormat.of(config, pretrained, inputs.get("tokenizer"))
        chat_format, (train, held_out) = cover(chat_format, ROLLOUT, train, held_out)
        check_prompts_fit(chain(train, held_out), chat_format, context_length(pretrained.config))
        overrides = Overrides(inputs.get("advantages"), inputs.get("policy_loss"))
        policy = Policy(pretrained, chat_format, config, distributed)
        return cls(distributed, Data(train, held_out, inherited), rewards, judge, overrides, policy)


class OnlineTrainer(ModelTrainer):
    shown = ("reward", "kl", "finished", "length")
    config: OnlineConfig
    overridable: tuple[str, ...]

    def __init__(self, config: OnlineConfig, job: OnlineJob, *others: Network | nn.Module) -> None:
        self.policy, self.rewards, self.overrides = job.policy, job.rewards, job.overrides
        super().__init__(config, job.distributed, job.data, job.policy.chat_format, job.policy.network, *others)
        self.collector = Collector(
            self.network,
            job.policy.chat_format,
            job.rewards,
            job.judge,
            job.distributed,
            config.max_new_tokens,
            self.stopwatch,
        )
        self.engine.free_memory = self.collector.sampler.stop_keeping
        self.last_step = self.annealing_steps = self.rewards.state.max_steps = config.steps
        self.setup |= job.overrides.checked(type(self).__name__.lower(), self.overridable)
        if any(each and each.writes_the_date for each in (job.rewards, job.judge)):
            self.setup["template_date"] = self.chat_format.date.isoformat()
        mixes = {name: mix for name, mix in (("reward", job.rewards), ("judge", job.judge)) if mix}
        self.setup |= {"judge_parts": "none"} | {f"{name}_parts": mix.description for name, mix in mixes.items()}
        self.mendable = {name: mix.fingerprint for name, mix in mixes.items()}
        self.initial_warnings = flawed_reward_models(mixes.values())
        self.prompts_used = 0

    @abstractmethod
    def update(self, groups: list[Group]) -> dict[str, Any]:
        """Learn from a rollout, and return metrics for the log."""

    def rollout(self) -> list[Group]:
        config, first = self.config, self.prompts_used
        self.prompts_used += config.prompts_per_step
        rows = shuffled_rows(len(self.data.train), config.seed, first, config.prompts_per_step)
        seeds = [(config.seed, number, 1) for number in range(first, self.prompts_used)]
        examples = [self.data.train[row] for row in rows]
        groups = self.collector.collect(examples, seeds, config.group_size, config.temperature)
        scores = iter(self.rewards.with_worst_for_unread([sample.score for group in groups for sample in group]))
        return [[replace(sample, score=next(scores)) for sample in group] for group in groups]

    def rollout_or_nothing(self) -> list[Group]:
        """If a reward fails, the state is still that of the last whole step, and can be saved."""
        prompts_used = self.prompts_used
        try:
            return self.rollout()
        except BaseException:
            self.prompts_used, self.is_between_steps = prompts_used, True
            raise

    def train_step(self) -> Outcome:
        self.rewards.state.global_step = self.step
        groups = self.rollout_or_nothing()
        samples = list(chain.from_iterable(groups))
        tokens = sum(len(sample.reply.tokens) for sample in samples)
        totals = np.array([sample.score.total for sample in samples if sample.score.total is not None])
        if not len(totals):
            say(f"No completion of step {self.step + 1} has a reward, so there is nothing to learn from it.")
        metrics = {
            **metrics_of([sample.as_row() for sample in samples]),
            "reward_std": float(np.std(totals - totals[0])) if len(totals) else None,  # exactly 0 if all are equal
            "completion_tokens": tokens,
            # The mean surprise of a model's own samples estimates its entropy, at no cost.
            "entropy": -sum(sum(sample.sampler_logprobs) for sample in samples) / tokens,
            **self.update(groups),
        }
        if self.rewards.models:
            metrics["too_long_to_score"] = mean(self.rewards.is_unread(sample.score) for sample in samples)
        logged = self.distributed.gather(self.rewards.logged())
        for name in {name: None for share in logged for name in share}:
            is_taken = name in (*metrics, "step", "seconds") or name.startswith("eval_")
            metrics[f"logged/{name}" if is_taken else name] = mean(share.get(name) for share in logged)
        self.step += 1
        shown = enumerate(groups[:LOGGED_GROUPS])
        return Outcome(metrics, [{"group": index, **each.as_row()} for index, group in shown for each in group])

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
        return self.engine.run([[text] for text in texts], lambda batch: {"found": measure(texts[batch])})["found"]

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

    def warnings(self, recent: Sequence[Metrics]) -> dict[str, str]:
        return online_warnings(recent, self.config.max_new_tokens, rewards_finishing="finished" in self.rewards.parts)

    def evaluate(self) -> Outcome:
        if not (examples := list(self.data.held_out)):
            return Outcome({})
        self.rewards.state.global_step, temperature = 0, self.config.eval_temperature
        # The same draws and the same point in a reward's schedule, so that two evaluations differ only by the model.
        groups = self.collector.collect(examples, [(index,) for index in range(len(examples))], 1, temperature)
        samples = [sample for (sample,) in groups]
        rows = self.collector.assess(samples)
        outcome = Outcome(self.summarise(rows), rows)
        if temperature:  # greedy replies are not samples of the policy, and say nothing of its KL
            outcome.metrics["kl"] = self.measure_kl(samples, temperature)
        return outcome

    def summarise(self, rows: Rows) -> dict[str, Any]:
        return metrics_of(rows) | intervals_of(rows, self.data.held_out.prompt_keys) | {"rows": len(rows)}

    def reassess(self, before: Outcome, after: Outcome) -> Outcome:
        """The first replies are scored again, since a reward may have been edited or have drifted in the meantime."""
        if not before.rows:
            return before
        held_out, rows = self.data.held_out, list(after.rows)
        if changed := [
            row for row, old in enumerate(before.rows) if old["completion_ids"] != rows[row]["completion_ids"]
        ]:
            found = self.collector.assess_again(
                [held_out[row] for row in changed], [before.rows[row] for row in changed]
            )
            for row, scored in zip(changed, found, strict=True):
                rows[row] = dict(scored)

        def finish(cut_off: list[int]) -> Rows:
            self.collector.sampler.stop_keeping()
            with self.policy.as_it_started() as network:
                examples, starts = [held_out[row] for row in cut_off], [rows[row] for row in cut_off]
                return replace(self.collector, network=network).assess_again(
                    examples, starts, self.config.eval_temperature
                )

        return Outcome(before.metrics | self.summarise(rows), with_room_to_finish(rows, after.rows, finish))

    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        return compare_replies(before, after, prompts)

    def remarks(self, before: Rows) -> list[str]:
        remarks = [*super().remarks(before), room_given(before), *self.initial_warnings.values()]
        if self.overrides != Overrides():
            remarks.append("To compare your functions with the built-in ones, run each on 4 seeds, then `rlhf report`.")
        return remarks

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"prompts_used": self.prompts_used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.prompts_used = state["prompts_used"]


def largest_gap(current: Tensor, sampler: Tensor) -> float:
    return (current - sampler).abs().max().item() if len(current) else 0.0


def combine_updates(updates: list[dict[str, Any]]) -> dict[str, Any]:
    """A rollout's metrics: the mean loss and norm, and the rest from before the weights moved."""
    return updates[0] | {name: mean(update[name] for update in updates) for name in ("loss", "grad_norm")}
