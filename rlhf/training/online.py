"""What the trainers that learn from their own samples share: rollouts, their metrics, and evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn

from classic.core.kl import k3
from classic.runtime.errors import UserError
from classic.runtime.hooks import Extras
from classic.runtime.logging.terminal import say
from classic.runtime.overrides import Overrides
from classic.runtime.run.trainer import Metrics, Outcome, Rows
from classic.runtime.verdict import Comparison
from rlhf.config import OnlineConfig
from rlhf.data.order import shuffled_rows
from rlhf.data.splits import load_tables
from rlhf.data.starts import seeded_starts
from rlhf.distributed.processes import Distributed
from rlhf.evaluation.assessment import compare_replies, intervals_of, metrics_of, room_given, with_room_to_finish
from rlhf.evaluation.warnings import flawed_reward_models, online_warnings
from rlhf.model.chat.format import ChatFormat
from rlhf.model.lineage import Lineage
from rlhf.model.loading import Pretrained
from rlhf.model.network import Network, context_length
from rlhf.model.policy import Policy
from rlhf.rewards.mix import mean
from rlhf.rollout.task import Task
from rlhf.training.batch import Batch
from rlhf.training.trainer import Data, Inputs, ModelTrainer, pretrained_model
from rlhf.types import Group, Trajectory

LOGGED_GROUPS = 4


class OnlineTrainer(ModelTrainer):
    """Learns from its own samples. A subclass writes `train_step`, from `rollout` to `finish_step`."""

    shown = ("reward", "kl", "finished", "length")
    config: OnlineConfig
    overridable: tuple[str, ...] = ()
    """Which of `advantages` and `policy_loss` the user may replace."""

    def __init__(self, config: OnlineConfig, distributed: Distributed, inputs: Inputs) -> None:
        """The model's weights are loaded last, after everything else has been checked."""
        self.config, self.distributed = config, distributed
        task = Task(config, inputs)
        self.rewards, judge = task.rewards, task.judge
        pretrained, chat_format, data = _load_prompts(config, inputs, task)
        self.overrides = Overrides(inputs.get("advantages"), inputs.get("policy_loss"))
        self.policy = Policy(pretrained, chat_format, config, distributed)
        super().__init__(config, distributed, data, chat_format, self.policy.network, *self.build_other_networks())
        self.collector = task.collector(self.network, chat_format, distributed)
        self.collector.stopwatch = self.stopwatch
        self.engine.free_memory = self.collector.sampler.stop_keeping
        self.last_step = self.annealing_steps = self.rewards.state.max_steps = config.steps
        self.prompts_used = self._prompts_at_last_step = 0

        mixes = {name: mix for name, mix in (("reward", self.rewards), ("judge", judge)) if mix}
        self.setup |= self.overrides.checked(type(self).__name__.lower(), self.overridable)
        self.setup |= {"judge_parts": "none"} | {f"{name}_parts": mix.description for name, mix in mixes.items()}
        if any(mix.writes_the_date for mix in mixes.values()):
            self.setup["template_date"] = chat_format.date.isoformat()
        self.replaceable_inputs = {name: mix.fingerprint for name, mix in mixes.items()}
        if task.world:
            self.setup["environment"] = task.world.description
            self.replaceable_inputs["code of the tools or the environment"] = task.world.fingerprint
        self.initial_warnings = flawed_reward_models(mixes.values())

    def build_other_networks(self) -> list[Network | nn.Module]:
        """Return any networks to train alongside the policy, such as a critic."""
        return []

    def rollout(self) -> list[Group]:
        """Sample and score a group of trajectories for each of the next `prompts_per_step` prompts."""
        config, first = self.config, self.prompts_used
        self.prompts_used += config.prompts_per_step
        self.rewards.state.global_step = self.step
        rows = shuffled_rows(len(self.data.train), config.seed, first, config.prompts_per_step)
        seeds = [(config.seed, number, 1) for number in range(first, self.prompts_used)]
        # If a reward fails, the weights are still those of the last whole step, and can be saved.
        self.is_between_steps = True
        groups = self.collector.collect(
            [self.data.train[row] for row in rows], seeds, config.group_size, config.temperature
        )
        self.is_between_steps = False
        self.rewards.give_worst_to_unread(list(chain.from_iterable(groups)))
        return groups

    def in_passes(self, minibatches: Sequence[Batch]) -> Iterator[Batch]:
        """Yield each minibatch once per pass, in a new order each time."""
        random = np.random.default_rng([self.config.seed, self.step, 2])
        for _ in range(self.config.passes):
            yield from (minibatches[index] for index in random.permutation(len(minibatches)).tolist())

    def reference_logprobs(self, batch: Batch, temperature: float) -> Tensor:
        """The log-prob of each token under the model from before training. → [N]."""
        with self.stopwatch("reference"):
            return self.engine.forward(batch, lambda each: self.policy.reference_logprobs(each.sequences, temperature))

    def measure_kl(self, trajectories: Sequence[Trajectory], temperature: float) -> float:
        """KL(policy‖reference) per token, from samples of the policy as it stands.

        The policy's log-probs are recomputed, because the sampler's have different rounding errors. The policy and the
        reference then use the same kernels, so the KL starts at exactly 0.
        """
        batch = Batch.of(trajectories)
        logprobs = self.engine.forward(batch, lambda each: self.network.logprobs(each.sequences, temperature))
        return k3(logprobs, self.reference_logprobs(batch, temperature)).mean().item()

    def sampler_gap(self, batch: Batch, logprobs: Tensor) -> float:
        """The largest difference between the trainer's log-prob of a token and the sampler's."""
        return (logprobs - batch["sampler_logprobs"]).abs().max().item() if len(batch) else 0.0

    def loss_extras(self, batch: Batch, logprobs: Tensor, old_logprobs: Tensor) -> Extras:
        """What a user's `policy_loss` may ask for."""
        return {
            "logprobs": lambda: logprobs,
            "old_logprobs": lambda: old_logprobs,
            "reference_logprobs": lambda: batch["reference_logprobs"],
            "entropy": lambda: self.network.entropy(batch.sequences, self.config.temperature),
            "lengths": lambda: batch.lengths,
        }

    def finish_step(self, groups: list[Group], updates: Sequence[Metrics], others: Metrics | None = None) -> Outcome:
        """Count the step, and return its metrics: the rollout's, its updates' and any `others`.

        With several updates, metrics whose names end in `loss` or `grad_norm` are averaged. The others are taken from
        the first update.
        """
        trajectories = list(chain.from_iterable(groups))
        rewards = np.array([each.reward for each in trajectories if each.reward is not None])
        if not len(rewards):
            say(f"No completion of step {self.step + 1} has a reward, so there is nothing to learn from it.")
        tokens = sum(len(each.tokens) for each in trajectories)
        metrics: dict[str, Any] = metrics_of([each.as_row() for each in trajectories])
        metrics["reward_std"] = float(np.std(rewards - rewards[0])) if len(rewards) else None  # 0 if all are equal.
        metrics["completion_tokens"] = tokens
        # The mean surprise of a model's own samples estimates its entropy, at no cost.
        metrics["entropy"] = -sum(sum(turn.logprobs) for each in trajectories for turn in each.turns) / tokens
        for name, first in updates[0].items():
            metrics[name] = mean(each[name] for each in updates) if name.endswith(("loss", "grad_norm")) else first
        metrics |= others or {}
        if self.rewards.models:
            metrics["too_long_to_score"] = mean(self.rewards.is_unread(each.reward_parts) for each in trajectories)
        logged = self.distributed.gather(self.rewards.logged())
        for name in {name: None for share in logged for name in share}:
            is_taken = name in (*metrics, "step", "seconds") or name.startswith("eval_")
            metrics[f"logged/{name}" if is_taken else name] = mean(share.get(name) for share in logged)

        self.step, self._prompts_at_last_step = self.step + 1, self.prompts_used
        shown = enumerate(groups[:LOGGED_GROUPS])
        return Outcome(metrics, [{"group": index, **each.as_row()} for index, group in shown for each in group])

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
        """Rescore the completions from before training, since a reward may have been edited or have drifted."""
        if not before.rows:
            return before
        rows, temperature = list(after.rows), self.config.eval_temperature

        def again(chosen: list[int], earlier: Rows, *, with_room: bool) -> Rows:
            self.collector.sampler.stop_keeping()
            with self.policy.as_it_started() as network:
                examples, replies = [self.data.held_out[row] for row in chosen], [earlier[row] for row in chosen]
                start = replace(self.collector, network=network)
                return start.assess_again(examples, replies, temperature, with_room=with_room)

        changed = [row for row, old in enumerate(before.rows) if old["completion_ids"] != rows[row]["completion_ids"]]
        for row, scored in zip(changed, again(changed, before.rows, with_room=False) if changed else (), strict=True):
            rows[row] = dict(scored)
        fair = with_room_to_finish(rows, after.rows, lambda cut_off: again(cut_off, rows, with_room=True))
        return Outcome(before.metrics | self.summarise(rows), fair)

    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        return compare_replies(before, after, prompts)

    def remarks(self, before: Rows) -> list[str]:
        remarks = [*super().remarks(before), room_given(before), *self.initial_warnings.values()]
        if self.overrides != Overrides():
            remarks.append("To compare your functions with the built-in ones, run each on 4 seeds, then `rlhf report`.")
        return remarks

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"prompts_used": self._prompts_at_last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.prompts_used = self._prompts_at_last_step = state["prompts_used"]


def _load_prompts(config: OnlineConfig, inputs: Inputs, task: Task) -> tuple[Pretrained, ChatFormat, Data]:
    pretrained = pretrained_model(config, inputs)
    inherited = Lineage.joined([Lineage.of(pretrained), *(each.lineage for each in task.rewards.models)])
    seen = Lineage.joined([inherited, *(each.lineage for each in (task.judge.models if task.judge else ()))])
    if task.has_data:
        train, held_out = load_tables(config, task.kind, inputs.get("data"), inputs.get("eval_data"), seen.has_seen)
    elif config.eval_data or "eval_data" in inputs:
        raise UserError("With --eval-data, the environment needs --data to train on too.")
    else:
        train = seeded_starts("training start", 1, config)
        held_out = seeded_starts("held-out start", config.eval_limit, config)
    task.check([train, held_out], held_out)
    chat_format = ChatFormat.of(config, pretrained, inputs.get("tokenizer"))
    chat_format, (train, held_out) = task.rendered(chat_format, context_length(pretrained.config), train, held_out)
    return pretrained, chat_format, Data(train, held_out, inherited)
