"""`rlhf eval`: how good a model's replies are, how sure that figure is, and whether it beats another's."""

from collections.abc import Iterator, Sequence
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
from classic.runtime.files import replacing, to_json
from classic.runtime.progress import progress_display
from classic.runtime.statistics import expected_best, mean_interval
from classic.runtime.terminal import say
from classic.runtime.trainer import Rows
from classic.runtime.verdict import column, verdict
from rlhf.cluster import Cluster
from rlhf.config import EvalConfig
from rlhf.data.intake import read_test_prompts
from rlhf.data.sources import DataSource
from rlhf.data.table import Table
from rlhf.group import Continuation
from rlhf.model.batching import MicroBatcher
from rlhf.model.chat import Codec
from rlhf.model.coverage import cover
from rlhf.model.loading import ModelSource, Pretrained
from rlhf.model.network import context_length
from rlhf.model.policy import load_writer
from rlhf.model.views import ROLLOUT, check_prompts_fit
from rlhf.rewards.mix import RewardSources, mean, reward_and_judge
from rlhf.rollout.assessment import DECIDING, TEXTS, compare_replies, figures_of
from rlhf.rollout.collector import Collector, Sample
from rlhf.rollout.engine import most_rows

KL_PROMPTS = 64


class EvalInputs(TypedDict, total=False):
    """Objects that take the place of a config's names."""

    model: ModelSource
    baseline: ModelSource
    tokenizer: PreTrainedTokenizerBase
    data: DataSource
    reward: RewardSources
    judge: RewardSources


@dataclass(frozen=True)
class _Contestant:
    name: str
    pretrained: Pretrained
    codec: Codec

    def was_trained_on(self, data: DataSource) -> bool:
        its_own = self.pretrained.run_settings.get("data", "")
        return bool(its_own) and isinstance(data, str) and Path(its_own).resolve() == Path(data).resolve()


class Evaluation:
    def __init__(self, config: EvalConfig, cluster: Cluster, inputs: EvalInputs) -> None:
        """Looks for all that could be wrong before any weights are loaded."""
        self.config, self.cluster, self.inputs = config, cluster, inputs
        if config.replies and Path(config.replies).expanduser().exists():
            raise UserError(f"--replies {config.replies} exists already. Choose another name.")
        table, is_test_split = read_test_prompts(config, inputs.get("data"))
        self.table: Table = table.select(slice(config.eval_limit))
        self.rewards, self.judge = reward_and_judge(config, inputs)
        for each in filter(None, (self.rewards, self.judge)):
            each.check(self.table)

        self.model = self._contestant("model", inputs.get("model", config.model))
        baseline = inputs.get("baseline", config.baseline)
        self.baseline = None if baseline == "" else self._contestant("baseline", baseline)
        data, self.caveat = inputs.get("data", config.data), ""
        if not is_test_split and any(each and each.was_trained_on(data) for each in (self.model, self.baseline)):
            self.caveat = f"{data} was trained on, so these figures are not held out. Those in a run's report are."
            say(self.caveat)

    def run(self) -> dict[str, Any]:
        with ExitStack() as stack:
            file = None
            if self.config.replies and self.cluster.is_main:
                scratch = stack.enter_context(replacing(Path(self.config.replies).expanduser()))
                file = stack.enter_context(scratch.open("w"))
            collector = self._collector(self.model)
            rows, samples = self._answer(self.model, collector, file)
            start = self.model.pretrained.start
            if not self.config.sampling_temperature and (self.baseline or start):  # greedy replies say nothing of a KL
                samples = self._collect(collector, range(min(KL_PROMPTS, len(self.table))), 1.0)
            own = self._by_micro_batch(collector, samples) if self.baseline or start else []
            del collector  # one model is in memory at a time

            result = self._figures(rows) | {"kl": None} | ({"caveat": self.caveat} if self.caveat else {})
            if start and not self.baseline:
                try:
                    result["kl"] = self._kl(own, self._collector(self._contestant("start", start.source)))
                except UserError as error:
                    say(f"There is no KL, for want of the model that the run started from. {error}")
            if self.baseline:
                collector = self._collector(self.baseline)
                result["kl"] = self._kl(own, collector)
                theirs, _ = self._answer(self.baseline, collector, file)
                outcome = verdict(compare_replies(theirs, rows, self.prompts), self.caveat)
                result |= {"baseline": self._figures(theirs), "verdict": outcome}
                say(f"Verdict against the baseline. {outcome['text']}")
        return result

    @cached_property
    def prompts(self) -> np.ndarray:
        """Each completion's prompt, as a number."""
        return self.table.prompt_keys.repeat(self.config.group_size)

    def _contestant(self, name: str, source: ModelSource) -> _Contestant:
        pretrained = Pretrained(source, self.config.trust_remote_code)
        if pretrained.is_classifier:
            raise UserError(f"--{name} is a reward model or classifier. It should be a causal language model.")
        is_ours = name == "model" or not isinstance(source, str)
        codec = Codec.of(self.config, pretrained, self.inputs.get("tokenizer") if is_ours else None)
        codec, (renderable,) = cover(codec, ROLLOUT, self.table)
        if name != "start":  # The start is loaded last, and only reads the replies.
            self.table = renderable
        check_prompts_fit(renderable, codec, context_length(pretrained.config))
        return _Contestant(name, pretrained, codec)

    def _collector(self, contestant: _Contestant) -> Collector:
        network = load_writer(contestant.pretrained, contestant.codec, self.cluster)
        return Collector(network, contestant.codec, self.rewards, self.judge, self.cluster, self.config.max_new_tokens)

    def _collect(self, collector: Collector, rows: range, temperature: float) -> list[Sample]:
        examples, seeds = [self.table[row] for row in rows], [(row, self.config.seed) for row in rows]
        groups = collector.collect(examples, seeds, self.config.group_size, temperature)
        return [sample for group in groups for sample in group]

    def _answer(self, contestant: _Contestant, collector: Collector, file: TextIO | None) -> tuple[Rows, list[Sample]]:
        """Every completion's numbers, and the first completion of the first few prompts. Texts are not kept."""
        config, count = self.config, len(self.table)
        size = max(1, 4 * most_rows(collector.network) * self.cluster.size // config.group_size)
        numbers: list[dict[str, Any]] = []
        kept: list[Sample] = []
        with progress_display(0, count, visible=self.cluster.is_main, unit="row") as show:
            for start in range(0, count, size):
                samples = self._collect(
                    collector, batch := range(start, min(start + size, count)), config.sampling_temperature
                )
                kept += samples[:: config.group_size][: KL_PROMPTS - len(kept)]
                for row in collector.assess(samples):
                    numbers.append({name: value for name, value in row.items() if name not in TEXTS})
                    if file:
                        file.write(to_json({"by": contestant.name, **row}) + "\n")
                show(batch.stop, {"by": contestant.name})
        return numbers, kept

    def _figures(self, rows: Rows) -> dict[str, Any]:
        figures: dict[str, Any] = figures_of(rows) | {"rows": len(self.table)}
        figures["unscored"] = column(rows, "reward").count(None)
        for name in DECIDING:
            values = np.array(column(rows, name), float)
            if (scored := ~np.isnan(values)).any():
                figures[f"{name}_low"], figures[f"{name}_high"] = mean_interval(values[scored], self.prompts[scored])
        scores = np.array(column(rows, "accuracy" if "accuracy" in figures else "reward"), float)
        return figures | dict(_best_of_k(scores.reshape(-1, self.config.group_size)))

    def _by_micro_batch(
        self, collector: Collector, samples: Sequence[Sample]
    ) -> list[tuple[list[Continuation], Tensor]]:
        """Each micro-batch's texts, with the model's log-probs of them."""
        texts = [sample.continuation for sample in samples]
        batches = MicroBatcher(self.config.micro_batch_tokens).split([[text] for text in texts], [collector.network])
        return [(texts[batch], self._logprobs(collector, texts[batch])) for batch in batches]

    @torch.no_grad()
    def _logprobs(self, collector: Collector, texts: Sequence[Continuation]) -> Tensor:
        return collector.network.logprobs(texts, self.config.sampling_temperature or 1.0).cpu()

    def _kl(self, own: Sequence[tuple[list[Continuation], Tensor]], anchor: Collector) -> float | None:
        """KL(model‖anchor) per token. The anchor reads the model's micro-batches, so that equal models round alike."""
        same_tokens = anchor.codec.tokenizer.get_vocab() == self.model.codec.tokenizer.get_vocab()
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
