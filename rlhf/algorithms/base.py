"""What the trainers share: an optimiser, and a way to run a step's work in micro-batches."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

from torch import nn
from transformers import PreTrainedTokenizerBase

from classic.runtime.loop import Trainer
from rlhf.config import TrainConfig
from rlhf.data.sources import DataSource
from rlhf.data.table import Table
from rlhf.group import Unit
from rlhf.learner import Cluster, Learner
from rlhf.model.batching import micro_batches, share_of
from rlhf.model.hardware import micro_batch_budget
from rlhf.model.loading import ModelSource
from rlhf.model.network import Network
from rlhf.rewards.mix import RewardSources


class Inputs(TypedDict, total=False):
    """Objects that take the place of a config's names."""

    model: ModelSource
    tokenizer: PreTrainedTokenizerBase
    data: DataSource
    eval_data: DataSource
    reward: RewardSources
    judge: RewardSources


@dataclasses.dataclass(frozen=True)
class Data:
    train: Table
    held_out: Table


class ModelTrainer(Trainer):
    annealing_steps: int
    """Where the learning rate would reach 0, with --anneal-lr."""

    def __init__(self, config: TrainConfig, cluster: Cluster, data: Data, network: Network, *others: nn.Module) -> None:
        self.config, self.cluster, self.data, self.network = config, cluster, data, network
        self.networks = [network]  # all that a micro-batch goes through
        self.learner = Learner([network.model, *others], config, cluster)
        self.setup = {
            "data": f"{len(data.train)} rows, fingerprint {data.train.fingerprint}",
            "lr": config.learning_rate,
            "dtype": str(network.dtype).removeprefix("torch."),
            "path": "fast" if network.packed else "stock",
        }

    def descend(self) -> float:
        """Take the optimiser's step on the gradients so far, and return their norm."""
        remaining = 1 - self.step / self.annealing_steps if self.config.anneal_lr else 1
        return self.learner.step(self.config.learning_rate * remaining)

    def my_batches(self, units: Sequence[Unit]) -> Iterator[list[int]]:
        """This process's share of the work, as indices, a micro-batch at a time."""
        mine = share_of(units, self.cluster.rank, self.cluster.size)
        longest = max((len(each) for unit in units for each in unit), default=0)
        budget = self.config.micro_batch_tokens or micro_batch_budget(
            self.networks, longest, checkpointing=self.config.activation_checkpointing
        )
        for batch in micro_batches([units[index] for index in mine], budget, packed=self.network.packed):
            yield mine[batch]

    def state_dict(self) -> dict[str, Any]:
        return {"learner": self.learner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
