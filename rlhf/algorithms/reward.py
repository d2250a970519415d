"""The reward model: Bradley-Terry on a classifier's one output, with a margin and centred scores."""

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from classic.core.preference import bradley_terry, centring
from classic.runtime.errors import UserError
from rlhf.algorithms.base import Inputs
from rlhf.algorithms.offline import OfflineTrainer, load_data
from rlhf.config import RewardConfig
from rlhf.data.columns import brief
from rlhf.data.example import Example
from rlhf.group import Continuation, Unit
from rlhf.learner import Cluster
from rlhf.model.chat import Codec
from rlhf.model.scorer import Scorer


def both_texts(codec: Codec, example: Example) -> Unit:
    return [Continuation.after(codec.scored_text(example, reply)) for reply in example.replies]


class RewardModel(OfflineTrainer):
    encode = staticmethod(both_texts)

    def __init__(self, config: RewardConfig, cluster: Cluster, inputs: Inputs) -> None:
        codec, data = load_data(config, inputs, "pairs", both_texts)
        for example in chain(data.train, data.held_out):
            _margin(example, config.margin)
        self.scorer = Scorer.trainable(inputs.get("model", config.model), codec, config, cluster.device, cluster.dtype)
        super().__init__(config, cluster, data, codec, self.scorer.network)

    def measure(self, examples: Sequence[Example], units: Sequence[Unit]) -> dict[str, Tensor]:
        chosen, rejected = self.scorer.logits([text.prompt for pair in units for text in pair]).view(-1, 2).T
        margins = torch.tensor([_margin(each, self.config.margin) for each in examples], device=chosen.device)
        loss = bradley_terry(chosen, rejected, margins) + self.config.centring_coef * centring(chosen, rejected)
        return {"loss": loss, "chosen": chosen, "rejected": rejected}

    def export(self, folder: Path) -> None:
        self.scorer.export(folder)


def _margin(example: Example, default: float) -> float:
    cell = example.columns.get("margin")
    try:
        if math.isfinite(margin := default if cell in (None, "") else float(cell)):
            return margin
    except (TypeError, ValueError):
        pass
    raise UserError(f"{example.place}: 'margin' should be a number such as 0.5, but is {brief(cell)}.")
