"""What the trainers share: an optimiser, a dispatcher for each step's work, and the export."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from torch import nn
from transformers import PreTrainedTokenizerBase

from classic.runtime.overrides import Advantages, PolicyLoss
from classic.runtime.terminal import say
from classic.runtime.trainer import Callback, Trainer
from rlhf.cluster import Cluster
from rlhf.config import ModelConfig, TrainConfig
from rlhf.data.sources import DataSource
from rlhf.data.table import Table
from rlhf.dispatcher import Dispatcher
from rlhf.learner import Learner
from rlhf.model.batching import MicroBatcher
from rlhf.model.chat import Codec
from rlhf.model.loading import ModelSource, Pretrained
from rlhf.model.network import Network
from rlhf.model.precision import dtype_name
from rlhf.model.training import export_model
from rlhf.rewards.mix import RewardSources


class Inputs(TypedDict, total=False):
    """Objects that take the place of a config's names, and functions that only Python can give."""

    model: ModelSource
    tokenizer: PreTrainedTokenizerBase
    data: DataSource
    eval_data: DataSource
    reward: RewardSources
    judge: RewardSources
    callbacks: Sequence[Callback]
    advantages: Advantages
    policy_loss: PolicyLoss


@dataclasses.dataclass(frozen=True)
class Data:
    train: Table
    held_out: Table


def pretrained_model(config: ModelConfig, inputs: Inputs) -> Pretrained:
    return Pretrained(inputs.get("model", config.model), config.trust_remote_code)


class ModelTrainer(Trainer):
    annealing_steps: int
    """Where the learning rate would reach 0, with --anneal-lr."""

    def __init__(
        self,
        config: TrainConfig,
        cluster: Cluster,
        data: Data,
        codec: Codec,
        network: Network,
        *others: Network | nn.Module,
    ) -> None:
        """`network` is exported. The `others` are trained beside it."""
        self.config, self.cluster, self.data, self.codec, self.network = config, cluster, data, codec, network
        self.exports_best = config.export_best
        if np.isin(data.train.prompt_keys, data.held_out.prompt_keys).any():
            self.caveat = "These prompts were trained on, so this says nothing of new ones."
        elif config.export_best:
            self.caveat = "The checkpoint was picked on these same rows, which flatters it."
        networks = [each for each in (network, *others) if isinstance(each, Network)]
        if config.activation_checkpointing:
            for each in networks:
                each.recompute_activations()
        modules = [each.model if isinstance(each, Network) else each for each in (network, *others)]
        self.learner = Learner(modules, config, cluster)
        self.dispatcher = Dispatcher(cluster, networks, self.learner, MicroBatcher(config.micro_batch_tokens))
        self.setup = {
            "data": f"{len(data.train)} rows, fingerprint {data.train.fingerprint}",
            "held_out_data": f"{len(data.held_out)} rows, fingerprint {data.held_out.fingerprint}",
            "lr": config.learning_rate,
            "dtype": dtype_name(cluster.dtype),
            "path": "fast" if network.packed else "stock",
        }
        if codec.writes_the_date:
            self.setup["template_date"] = codec.date.isoformat()
        if cluster.size > 1:
            layout = "a shard of every weight (FSDP2)" if cluster.shards else "a whole model"
            say(f"{cluster.size} processes, each with {layout}.")

    def descend(self) -> float:
        """Take the optimiser's step on the gradients so far, and return their norm."""
        remaining = 1 - self.step / self.annealing_steps if self.config.anneal_lr else 1
        return self.learner.step(self.config.learning_rate * remaining)

    def prepare_export(self) -> None:
        self.network = self.network.for_export()

    def export(self, folder: Path) -> None:
        export_model(self.network, folder)
        self.codec.tokenizer.save_pretrained(folder)

    def state_dict(self) -> dict[str, Any]:
        return {"learner": self.learner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
