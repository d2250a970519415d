"""`rlhf eval`: how good a model's replies are, how certain that is, and whether it beats another's."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO, TypedDict

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from classic.core.kl import k3
from classic.runtime.errors import UserError
from classic.runtime.logging.progress import progress_display
from classic.runtime.logging.terminal import say
from classic.runtime.run.trainer import Rows
from classic.runtime.statistics import expected_best
from classic.runtime.system.files import replacing, to_json
from classic.runtime.verdict import column, verdict
from rlhf.config import EvalConfig
from rlhf.data.intake import read_test_rows
from rlhf.data.sources import DataSource
from rlhf.data.splits import without_trained
from rlhf.data.starts import seeded_starts
from rlhf.distributed.processes import Distributed
from rlhf.evaluation.advice import next_step
from rlhf.evaluation.assessment import TEXTS, compare_replies, intervals_of, metrics_of, room_given, with_room_to_finish
from rlhf.evaluation.warnings import flawed_reward_models
from rlhf.model.batching import MicroBatcher
from rlhf.model.chat.format import ChatFormat, with_format_of
from rlhf.model.lineage import Lineage
from rlhf.model.loading import ModelSource, Pretrained
from rlhf.model.network import context_length
from rlhf.model.policy import load_causal_lm
from rlhf.rewards.mix import RewardSources, mean
from rlhf.rollout.collector import Collector
from rlhf.rollout.engine.sampler import most_rows
from rlhf.rollout.episodes.environments import EnvironmentSource
from rlhf.rollout.episodes.tools import Tool
from rlhf.rollout.episodes.world import Factory
from rlhf.rollout.task import Task
from rlhf.types import Continuation, Trajectory

KL_PROMPTS = 64
SEEDED_STARTS = 200


class EvalInputs(TypedDict, total=False):
    """Objects that take the place of a config's names."""

    model: ModelSource
    baseline: ModelSource
    tokenizer: PreTrainedTokenizerBase
    data: DataSource
    reward: RewardSources
    judge: RewardSources
    tools: Sequence[Tool | str]
    env: EnvironmentSource
    environment_factory: Factory | Mapping[str, Factory]


@dataclass(frozen=True)
class _Contestant:
    name: str
    pretrained: Pretrained
    chat_format: ChatFormat
    suffix: str
    """The one that it was trained with, unless the prompts have one already."""


class Evaluation:
    def __init__(self, config: EvalConfig, distributed: Distributed, inputs: EvalInputs) -> None:
        """Looks for all that could be wrong before any weights are loaded."""
        if config.replies and Path(config.replies).expanduser().exists():
            raise UserError(f"--replies {config.replies} exists already. Choose another name.")
        model = Pretrained(inputs.get("model", config.model), config.trust_remote_code)
        source = inputs.get("baseline", config.baseline)
        baseline = None if source == "" else Pretrained(source, config.trust_remote_code)
        # A model with no format of its own is taken for the other one's starting point.
        leader = model if model.training_record else baseline or model
        self.config = with_format_of(leader, config, "prompt_suffix")
        self.distributed, self.inputs, self.has_suffix = distributed, inputs, bool(config.prompt_suffix)
        self.task = task = Task(config, inputs)
        if task.has_data:
            table = read_test_rows(config, task.kind, inputs.get("data"))
        else:
            table = seeded_starts("held-out start", config.eval_limit or SEEDED_STARTS, config)
        mixes = [mix for mix in (task.rewards, task.judge) if mix]

        lineages = [Lineage.of(each) for each in (model, baseline) if each]
        seen = Lineage.joined([*lineages, *(each.lineage for mix in mixes for each in mix.models)])
        kept = table if config.keep_trained else without_trained(table, seen.has_seen(table))
        self.left_out, self.table = len(table) - len(kept), kept.select(slice(config.eval_limit))
        self.caveat = "Prompts that were trained on are among these, so the metrics are not held out."
        self.caveat *= bool(seen.has_seen(self.table).any())
        task.check([self.table], self.table)
        self.warnings = list(flawed_reward_models(mixes).values())
        for warning in self.warnings:
            say(f"Warning: {warning}")

        self.model = self._contestant("model", model, self.config)
        has_its_own = baseline and baseline.training_record and baseline is not leader
        theirs = with_format_of(baseline, config, "prompt_suffix") if baseline and has_its_own else self.config
        self.baseline = baseline and self._contestant("baseline", baseline, theirs)

    def run(self) -> dict[str, Any]:
        with ExitStack() as stack:
            file = None
            if self.config.replies and self.distributed.is_main:
                scratch = stack.enter_context(replacing(Path(self.config.replies).expanduser()))
                file = stack.enter_context(scratch.open("w"))
            collector = self._collector(self.model)
            rows, samples = self._answer(self.model, collector, file)
            start = self.model.pretrained.start
            if not self.config.sampling_temperature and (self.baseline or start):  # greedy replies say nothing of a KL
                samples = self._collect(self.model, collector, range(min(KL_PROMPTS, len(self.table))), 1.0)
            own = self._by_micro_batch(collector, samples) if self.baseline or start else []
            del collector  # one model is in memory at a time

            result = self._figures(rows) | {"kl": None, "left_out_as_trained": self.left_out}
            result |= {"caveat": self.caveat} if self.caveat else {}
            if start and not self.baseline:
                try:
                    result["kl"] = self._kl(own, self._collector(self._contestant("start", start, self.config)))
                except UserError as error:
                    say(f"There is no KL, for want of the model that the run started from. {error}")
            if self.baseline:
                collector = self._collector(self.baseline)
                result["kl"] = self._kl(own, collector)
                theirs, _ = self._answer(self.baseline, collector, file)
                outcome = self._verdict(theirs, rows, collector, self.baseline.suffix)
                result |= {"baseline": self._figures(theirs), "verdict": outcome}
                say(f"Verdict against the baseline. {outcome['text']}")
        return result

    @cached_property
    def prompts(self) -> np.ndarray:
        """Each completion's prompt, as a number."""
        return self.table.prompt_keys.repeat(self.config.group_size)

    def _verdict(self, theirs: Rows, ours: Rows, baseline: Collector, suffix: str) -> dict[str, Any]:
        def finish(cut_off: list[int]) -> Rows:
            examples = [self.table[row // self.config.group_size].with_suffix(suffix) for row in cut_off]
            replies = [theirs[row] for row in cut_off]
            return baseline.assess_again(examples, replies, self.config.sampling_temperature, with_room=True)

        fair = with_room_to_finish(theirs, ours, finish)
        found = compare_replies(fair, ours, self.prompts)
        remarks = [room_given(fair), *self.warnings, next_step(found, "give more rows", trains=False)]
        return verdict(found, self.caveat, " ".join(filter(None, remarks)))

    def _contestant(self, name: str, pretrained: Pretrained, config: EvalConfig) -> _Contestant:
        if pretrained.is_classifier:
            raise UserError(f"--{name} is a reward model or classifier. It should be a causal language model.")
        is_ours = name == "model" or not isinstance(pretrained.source, str)
        chat_format = ChatFormat.of(config, pretrained, self.inputs.get("tokenizer") if is_ours else None)
        chat_format, (renderable,) = self.task.rendered(chat_format, context_length(pretrained.config), self.table)
        if name != "start":  # The start is loaded last, and only reads the replies.
            self.table = renderable
        return _Contestant(name, pretrained, chat_format, "" if self.has_suffix else config.prompt_suffix)

    def _collector(self, contestant: _Contestant) -> Collector:
        network = load_causal_lm(contestant.pretrained, contestant.chat_format, self.distributed)
        return self.task.collector(network, contestant.chat_format, self.distributed)

    def _collect(
        self, contestant: _Contestant, collector: Collector, rows: range, temperature: float
    ) -> list[Trajectory]:
        examples = [self.table[row].with_suffix(contestant.suffix) for row in rows]
        seeds = [(row, self.config.seed) for row in rows]
        groups = collector.collect(examples, seeds, self.config.group_size, temperature)
        return [sample for group in groups for sample in group]

    def _answer(
        self, contestant: _Contestant, collector: Collector, file: TextIO | None
    ) -> tuple[Rows, list[Trajectory]]:
        """Every completion's numbers, and the first completion of the first few prompts. Texts are not kept."""
        config, count = self.config, len(self.table)
        size = max(1, 4 * most_rows(collector.network) * self.distributed.size // config.group_size)
        numbers: list[dict[str, Any]] = []
        kept: list[Trajectory] = []
        with progress_display(0, count, visible=self.distributed.is_main, unit="row") as show:
            for start in range(0, count, size):
                samples = self._collect(
                    contestant, collector, batch := range(start, min(start + size, count)), config.sampling_temperature
                )
                kept += samples[:: config.group_size][: KL_PROMPTS - len(kept)]
                for row in collector.assess(samples):
                    tokens = row.pop("completion_ids")
                    numbers.append({name: value for name, value in row.items() if name not in TEXTS})
                    if contestant is self.baseline and not row["finished"]:  # It may be given room to finish.
                        numbers[-1]["completion_ids"] = array("i", tokens)
                    if file:
                        file.write(to_json({"by": contestant.name, **row}) + "\n")
                show(batch.stop, {"by": contestant.name})
        return numbers, kept

    def _figures(self, rows: Rows) -> dict[str, Any]:
        metrics: dict[str, Any] = metrics_of(rows) | {"rows": len(self.table)}
        metrics["unscored"] = column(rows, "reward").count(None)
        metrics |= intervals_of(rows, self.prompts)
        scores = np.array(column(rows, "accuracy" if "accuracy" in metrics else "reward"), float)
        return metrics | dict(_best_of_k(scores.reshape(-1, self.config.group_size)))

    def _by_micro_batch(
        self, collector: Collector, samples: Sequence[Trajectory]
    ) -> list[tuple[list[Continuation], Tensor]]:
        """Each micro-batch's texts, with the model's log-probs of them."""
        texts: list[Continuation] = [turn for each in samples for turn in each.turns]
        batches = MicroBatcher(self.config.micro_batch_tokens).split([[text] for text in texts], [collector.network])
        return [(texts[batch], self._logprobs(collector, texts[batch])) for batch in batches]

    @torch.no_grad()
    def _logprobs(self, collector: Collector, texts: Sequence[Continuation]) -> Tensor:
        return collector.network.logprobs(texts, self.config.sampling_temperature or 1.0).cpu()

    def _kl(self, own: Sequence[tuple[list[Continuation], Tensor]], anchor: Collector) -> float | None:
        """KL(model‖anchor) per token. The anchor reads the model's micro-batches, so that equal models round alike."""
        same_tokens = anchor.chat_format.tokenizer.get_vocab() == self.model.chat_format.tokenizer.get_vocab()
        if not same_tokens or max(len(text) for texts, _ in own for text in texts) > anchor.network.context_length:
            say("There is no KL, as the two models do not read the same tokens.")
            return None
        return torch.cat([k3(logprobs, self._logprobs(anchor, texts)) for texts, logprobs in own]).mean().item()


def _best_of_k(groups: np.ndarray) -> Iterator[tuple[str, float | None]]:
    """pass@k where scores are 0 or 1, and otherwise best@k, for k = 1, 2, 4 and so on up to the group's size."""
    size, scored = groups.shape[1], [group[~np.isnan(group)] for group in groups]
    name = "pass" if np.isin(np.concatenate(scored), (0, 1)).all() else "best"
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        yield f"{name}@{k}", mean(expected_best(group, k) for group in scored if len(group) >= k)
