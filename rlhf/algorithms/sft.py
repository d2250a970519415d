"""Supervised fine-tuning: the mean negative log-prob of the assistant's tokens, in every one of its turns."""

import numpy as np
import torch

from classic.runtime.run.trainer import Outcome, Rows
from classic.runtime.verdict import Comparison, compare
from rlhf.config import SFTConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.chat import views
from rlhf.model.policy import Policy
from rlhf.training import Batch, Loss, OfflineTrainer
from rlhf.training.offline import load_data, scores
from rlhf.training.trainer import Inputs


class SFT(OfflineTrainer):
    shown = ("loss",)
    encode = staticmethod(views.demonstration)

    def __init__(self, config: SFTConfig, distributed: Distributed, inputs: Inputs) -> None:
        pretrained, chat_format, data = load_data(config, inputs, views.SFT, self.encode)
        self.policy = Policy(pretrained, chat_format, config, distributed, with_reference=False)
        super().__init__(config, distributed, data, chat_format, self.policy.network)

    def train_step(self) -> Outcome:
        batch = self.next_batch()
        loss, _ = self.engine.forward_backward(batch, self.loss)
        grad_norm = self.engine.step()
        return self.finish_step({"loss": loss, "grad_norm": grad_norm})

    def loss(self, batch: Batch) -> Loss:
        logprobs = self.network.logprobs(batch.sequences)
        losses = -torch.stack([row.sum() for row in logprobs.split(batch.lengths.tolist())])
        return losses / batch["denominator"], {"loss": losses, "tokens": batch.lengths}

    def loss_denominator(self, batch: Batch) -> int:
        return int(batch.lengths.sum())

    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        old, new = (scores(rows, "loss").tolist() for rows in (before, after))
        return compare("loss", old, new, "prompts", prompts, scores(after, "tokens"))
