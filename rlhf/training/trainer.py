"""What the trainers share: an engine, the verdict on held-out rows, checkpoints and the export."""

import dataclasses
import json
import math
import zlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from classic.runtime.errors import UserError
from classic.runtime.hooks import Extras
from classic.runtime.kernels.private import swap_attention
from classic.runtime.logging.terminal import say
from classic.runtime.overrides import Advantages, PolicyLoss
from classic.runtime.run.resuming import earlier_record
from classic.runtime.run.secrets import redact
from classic.runtime.run.trainer import Callback, Outcome, Rows, Trainer
from classic.runtime.verdict import Comparison, column, verdict
from rlhf.config import ModelConfig, TrainConfig
from rlhf.data import version_1
from rlhf.data.sources import DataSource
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.evaluation import advice
from rlhf.model.batching import MicroBatcher
from rlhf.model.chat.format import ChatFormat
from rlhf.model.kernels.precision import dtype_name
from rlhf.model.lineage import Lineage
from rlhf.model.loading import ModelSource, Pretrained
from rlhf.model.network import Network
from rlhf.model.preparing import export_model
from rlhf.rewards.mix import RewardSources
from rlhf.rollout.episodes.environments import EnvironmentSource
from rlhf.rollout.episodes.tools import Tool
from rlhf.rollout.episodes.world import Factory
from rlhf.training.engine import Engine
from rlhf.training.optimizer import Optimizer


class Inputs(TypedDict, total=False):
    """Objects that take the place of a config's names, and functions that only Python can give."""

    model: ModelSource
    tokenizer: PreTrainedTokenizerBase
    data: DataSource
    eval_data: DataSource
    reward: RewardSources
    judge: RewardSources
    tools: Sequence[Tool | str]
    env: EnvironmentSource
    environment_factory: Factory | Mapping[str, Factory]
    callbacks: Sequence[Callback]
    advantages: Advantages
    policy_loss: PolicyLoss


@dataclasses.dataclass(frozen=True)
class Data:
    train: ExampleTable
    held_out: ExampleTable
    inherited: Lineage
    """What the model and its rewards were trained on before this run."""


def pretrained_model(config: ModelConfig, inputs: Inputs) -> Pretrained:
    return Pretrained(inputs.get("model", config.model), config.trust_remote_code)


class ModelTrainer(Trainer):
    """It has an `engine` for the algorithm's `train_step`, and looks after the verdict, checkpoints and the export."""

    command = ""
    """What its run folders are called. Default: the name of the class, in lower case."""
    annealing_steps: int
    """The step at which the learning rate would reach 0, with --anneal-lr."""

    def __init__(
        self,
        config: TrainConfig,
        distributed: Distributed,
        data: Data,
        chat_format: ChatFormat,
        network: Network,
        *others: Network | nn.Module,
    ) -> None:
        """`network` is exported. The `others` are trained beside it."""
        self.config, self.distributed, self.data = config, distributed, data
        self.chat_format, self.network, self.exports_best = chat_format, network, config.export_best
        networks = [each for each in (network, *others) if isinstance(each, Network)]
        for each in networks if config.activation_checkpointing else ():
            each.recompute_activations()
        modules = [each.model if isinstance(each, Network) else each for each in (network, *others)]
        self.optimizer, batcher = Optimizer(modules, config, distributed), MicroBatcher(config.micro_batch_tokens)
        self.engine = Engine(distributed, networks, self.optimizer, batcher, self.learning_rate)

        is_version_1 = version_1.made(earlier_record(config))
        self.setup = self._describe_inputs() | (version_1.SETUP if is_version_1 else {})
        self.lineage = Lineage.joined([data.inherited, Lineage.of_rows(data.train)])
        self.is_untouched = ~self.lineage.has_seen(data.held_out)
        # Every other prompt picks the best checkpoint, which leaves the rest to judge it. Version 1 picked on all.
        self.picks = (np.unique(data.held_out.prompt_keys, return_inverse=True)[1] % 2 == 0) | is_version_1
        self.judges = self.is_untouched & ~(self.picks & config.export_best)
        if config.export_best:  # To the export, being picked on a prompt is being trained on it.
            self.lineage = Lineage.joined([self.lineage, Lineage.of_rows(data.held_out.select(self.picks))])
        if distributed.size > 1:
            layout = "a shard of every weight (FSDP2)" if distributed.shards else "a whole model"
            say(f"{distributed.size} processes, each with {layout}.")

    def _describe_inputs(self) -> dict[str, Any]:
        chat, data = self.chat_format, self.data
        prompt_format = chat.raw_text, chat.template_kwargs, chat.tokenizer.chat_template, len(chat.tokenizer)
        return {
            "data": data.train.description,
            "held_out_data": data.held_out.description,
            "held_out_prompts": f"{zlib.crc32(data.held_out.prompt_keys.tobytes()):08x}",
            "prompt_format": f"{zlib.crc32(json.dumps(prompt_format).encode()):08x}",
            "lr": self.config.learning_rate,
            "dtype": dtype_name(self.distributed.dtype),
            "path": "fast" if self.network.packed else "stock",
        } | ({"template_date": chat.date.isoformat()} if chat.writes_the_date else {})

    def learning_rate(self) -> float:
        remaining = 1 - self.step / self.annealing_steps if self.config.anneal_lr else 1
        return self.config.learning_rate * remaining

    def callback_extras(self, cleanup: ExitStack) -> Extras:
        def model() -> PreTrainedModel:
            if self.distributed.shards:
                raise UserError("With --fsdp no process has the whole model, so a callback cannot be given it.")
            if self.network.packed:  # Our attention function takes only packs.
                cleanup.callback(swap_attention, self.network.model, swap_attention(self.network.model, "eager"))
            cleanup.enter_context(self.network.autocast())
            return self.network.model

        return {"model": model, "tokenizer": lambda: self.chat_format.tokenizer}

    @abstractmethod
    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        """What two evaluations of the same rows show, with the metric that decides the verdict first."""

    def compare_on(self, chosen: np.ndarray, before: Rows, after: Rows) -> list[Comparison]:
        if not before or not after or not chosen.any():
            return []
        old, new = (list(compress(each, chosen)) for each in (before, after))
        return self.compare(old, new, self.data.held_out.prompt_keys[chosen])

    def merit(self, evaluation: Outcome) -> float:
        if not (found := self.compare_on(self.picks, evaluation.rows, evaluation.rows)):
            return -math.inf
        return -found[0].after if found[0].figure == "loss" else found[0].after

    def sensitivity(self, before: Rows) -> str:
        if not (found := self.compare_on(self.judges, before, before)):
            return ""
        return advice.sensitivity(found[0].figure, column(before, found[0].figure), found[0].count)

    def verdict(self, before: Rows, after: Rows) -> dict[str, Any]:
        if len(self.judges) and not self.judges.any():
            used = "picked the checkpoint" if self.is_untouched.any() else "were trained on"
            flaw = f"These prompts {used}, so that says nothing of new ones. Give others to `rlhf eval`."
            return verdict(self.compare_on(~self.judges, before, after), flaw)
        found = self.compare_on(self.judges, before, after)
        return verdict(found, advice=" ".join(filter(None, [*self.remarks(before), advice.next_step(found)])))

    def remarks(self, before: Rows) -> list[str]:
        """What a reader of the verdict has to know."""
        return ["The other half of the held-out prompts picked the checkpoint."] if self.exports_best else []

    def prepare_export(self) -> None:
        self.network = self.network.for_export()

    def export(self, folder: Path) -> None:
        export_model(self.network, folder)
        self.chat_format.tokenizer.save_pretrained(folder)
        arguments = redact(json.dumps(self.chat_format.template_kwargs))
        prompt_format = {"raw_text": self.chat_format.raw_text, "template_kwargs": arguments}
        self.lineage.save(folder, prompt_format | {"prompt_suffix": redact(self.config.prompt_suffix)})

    def state_dict(self) -> dict[str, Any]:
        return {"learner": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["learner"])
