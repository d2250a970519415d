"""Supervised fine-tuning: the mean negative log-prob of the assistant's tokens, in every one of its turns."""

import torch

from classic.runtime.run.trainer import Outcome
from rlhf.training import Batch, Loss, OfflineTrainer


class SFT(OfflineTrainer):
    shown = ("loss",)

    def train_step(self) -> Outcome:
        batch = self.next_batch()
        loss, _ = self.engine.forward_backward(batch, self.loss)
        grad_norm = self.engine.step()
        return self.finish_step({"loss": loss, "grad_norm": grad_norm})

    def loss(self, batch: Batch) -> Loss:
        logprobs = self.network.logprobs(batch.sequences)
        losses = -torch.stack([row.sum() for row in logprobs.split(batch.lengths.tolist())])
        return losses / batch["denominator"], {"loss": losses}

    def loss_denominator(self, batch: Batch) -> int:
        return int(batch.lengths.sum())
