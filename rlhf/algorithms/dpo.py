"""DPO (Rafailov et al. 2023): Bradley-Terry on the implicit reward β log(current / reference)."""

from typing import Any

import torch

from classic.core.preference import bradley_terry
from classic.runtime.run.trainer import Outcome
from rlhf.config import DPOConfig
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.training import Batch, Loss, PairTrainer
from rlhf.training.offline import pair_accuracy
from rlhf.training.trainer import Inputs

_UNKNOWN = 1.0  # No log-prob is above 0.


class DPO(PairTrainer):
    needs_reference = True

    def __init__(self, config: DPOConfig, distributed: Distributed, inputs: Inputs) -> None:
        super().__init__(config, distributed, inputs)
        # The reference's log-probs of each row's two replies, so that no later epoch or evaluation computes them.
        self.references = {
            name: torch.full((len(getattr(self.data, name)), 2), _UNKNOWN) for name in ("train", "held_out")
        }

    def train_step(self) -> Outcome:
        batch = self.next_batch()
        loss, outputs = self.engine.forward_backward(batch, self.loss)
        grad_norm = self.engine.step()
        return self.finish_step({"loss": loss, "grad_norm": grad_norm, "accuracy": pair_accuracy(outputs)})

    def loss(self, batch: Batch) -> Loss:
        """−log σ(r(chosen) − r(rejected)), where r is β log(π / reference) of a whole reply."""
        logprobs = self.sum_per_reply(self.network.logprobs(batch.sequences), batch)
        chosen, rejected = self.config.beta * (logprobs - batch["reference_logprobs"]).T
        losses = bradley_terry(chosen, rejected)
        return losses / batch["denominator"], {"loss": losses, "chosen": chosen, "rejected": rejected}

    def precompute(self, batch: Batch, table: ExampleTable) -> None:
        known = self.references["train" if table is self.data.train else "held_out"]
        if len(new := batch.select(known[batch["row"], 0] == _UNKNOWN)):
            known[new["row"]] = self.engine.forward(
                new, lambda each: self.sum_per_reply(self.policy.reference_logprobs(each.sequences), each)
            )
        batch.per_row["reference_logprobs"] = known[batch["row"]]

    def state_dict(self) -> dict[str, Any]:
        # Computed again, they would round differently.
        return super().state_dict() | {"reference_logprobs": self.references}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.references |= {name: known.clone() for name, known in state.get("reference_logprobs", {}).items()}
