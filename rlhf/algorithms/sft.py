"""Supervised fine-tuning: the mean negative log-prob of the assistant's tokens, in every one of its turns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from classic.runtime.run.trainer import Rows
from classic.runtime.verdict import Comparison, compare
from rlhf.config import SFTConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.chat import views
from rlhf.model.policy import Policy
from rlhf.training.engine import Outputs
from rlhf.training.offline import OfflineTrainer, load_data, scores
from rlhf.training.trainer import Inputs, pretrained_model
from rlhf.types import Unit


class SFT(OfflineTrainer):
    shown = ("loss",)
    encode = staticmethod(views.demonstration)

    def __init__(self, config: SFTConfig, distributed: Distributed, inputs: Inputs) -> None:
        pretrained = pretrained_model(config, inputs)
        chat_format, data = load_data(config, inputs, pretrained, views.SFT, views.demonstration)
        self.policy = Policy(pretrained, chat_format, config, distributed, with_reference=False)
        super().__init__(config, distributed, data, chat_format, self.policy.network)

    def terms_in(self, units: Sequence[Unit]) -> int:
        return sum(len(turn.tokens) for unit in units for turn in unit)

    def measure(self, units: Sequence[Unit], constants: Tensor) -> Outputs:
        logprobs = self.network.logprobs([turn for unit in units for turn in unit])
        tokens = [self.terms_in([unit]) for unit in units]
        return {"loss": -torch.stack([each.sum() for each in logprobs.split(tokens)]), "tokens": torch.tensor(tokens)}

    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        old, new = (scores(rows, "loss").tolist() for rows in (before, after))
        return compare("loss", old, new, "prompts", prompts, scores(after, "tokens"))
