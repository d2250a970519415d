"""Supervised fine-tuning: the mean negative log-prob of the assistant's tokens, in every one of its turns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from classic.runtime.trainer import Rows
from classic.runtime.verdict import Comparison, compare
from rlhf.algorithms.base import Inputs, pretrained_model
from rlhf.algorithms.offline import OfflineTrainer, load_data, scores
from rlhf.cluster import Cluster
from rlhf.config import SFTConfig
from rlhf.dispatcher import Measures
from rlhf.group import Unit
from rlhf.model import views
from rlhf.model.policy import Policy


class SFT(OfflineTrainer):
    shown = ("loss",)
    encode = staticmethod(views.demonstration)

    def __init__(self, config: SFTConfig, cluster: Cluster, inputs: Inputs) -> None:
        pretrained = pretrained_model(config, inputs)
        codec, data = load_data(config, inputs, pretrained, views.SFT, views.demonstration)
        self.policy = Policy(pretrained, codec, config, cluster, with_reference=False)
        super().__init__(config, cluster, data, codec, self.policy.network)

    def terms_in(self, units: Sequence[Unit]) -> int:
        return sum(len(turn.tokens) for unit in units for turn in unit)

    def measure(self, units: Sequence[Unit], constants: Tensor) -> Measures:
        logprobs = self.network.logprobs([turn for unit in units for turn in unit])
        tokens = [self.terms_in([unit]) for unit in units]
        return {"loss": -torch.stack([each.sum() for each in logprobs.split(tokens)]), "tokens": torch.tensor(tokens)}

    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        old, new = (scores(rows, "loss").tolist() for rows in (before, after))
        return compare("loss", old, new, "prompts", prompts, scores(after, "tokens"))
