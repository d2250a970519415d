"""DPO (Rafailov et al. 2023): Bradley-Terry on the implicit reward β log(current / reference)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from classic.core.preference import bradley_terry
from classic.runtime.run.trainer import Outcome
from rlhf.config import DPOConfig
from rlhf.data.example import Example
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.model.chat import views
from rlhf.model.chat.format import ChatFormat
from rlhf.model.policy import Policy
from rlhf.training import Batch, Loss, OfflineTrainer
from rlhf.training.offline import load_data, pair_accuracy
from rlhf.training.trainer import Inputs
from rlhf.types import Continuation, Unit

_UNKNOWN = 1.0  # No log-prob is above 0.


@dataclass
class ReplyTurn(Continuation):
    """One of the assistant's turns in a reply. A reply that calls tools has several."""

    is_chosen: bool


def both_replies(chat_format: ChatFormat, example: Example) -> Unit:
    chosen, rejected = (map(chat_format.continuation, turns) for turns in views.turns_by_reply(chat_format, example))
    return [ReplyTurn(turn.prompt, turn.tokens, side is chosen) for side in (chosen, rejected) for turn in side]


class DPO(OfflineTrainer):
    encode = staticmethod(both_replies)

    def __init__(self, config: DPOConfig, distributed: Distributed, inputs: Inputs) -> None:
        pretrained, chat_format, data = load_data(config, inputs, views.DPO, both_replies)
        self.policy = Policy(pretrained, chat_format, config, distributed)
        super().__init__(config, distributed, data, chat_format, self.policy.network)
        # The reference's log-probs of each row's two replies, so that no later epoch or evaluation computes them.
        self.references = {name: torch.full((len(getattr(data, name)), 2), _UNKNOWN) for name in ("train", "held_out")}

    def train_step(self) -> Outcome:
        batch = self.next_batch()
        loss, outputs = self.engine.forward_backward(batch, self.loss)
        grad_norm = self.engine.step()
        return self.finish_step({"loss": loss, "grad_norm": grad_norm, "accuracy": pair_accuracy(outputs)})

    def loss(self, batch: Batch) -> Loss:
        """−log σ(r(chosen) − r(rejected)), where r is β log(π / reference) of a whole reply."""
        logprobs = _per_reply(self.network.logprobs(batch.sequences), batch)
        chosen, rejected = self.config.beta * (logprobs - batch["reference_logprobs"]).T
        losses = bradley_terry(chosen, rejected)
        return losses / batch["denominator"], {"loss": losses, "chosen": chosen, "rejected": rejected}

    def precompute(self, batch: Batch, table: ExampleTable) -> None:
        known = self.references["train" if table is self.data.train else "held_out"]
        if len(new := batch.select(known[batch["row"], 0] == _UNKNOWN)):
            known[new["row"]] = self.engine.forward(
                new, lambda each: _per_reply(self.policy.reference_logprobs(each.sequences), each)
            )
        batch.per_row["reference_logprobs"] = known[batch["row"]]

    def state_dict(self) -> dict[str, Any]:
        # Computed again, they would round differently.
        return super().state_dict() | {"reference_logprobs": self.references}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.references |= {name: known.clone() for name, known in state.get("reference_logprobs", {}).items()}


def _per_reply(logprobs: Tensor, batch: Batch) -> Tensor:
    """From each token's log-prob to each whole reply's. [N] → [B, 2]."""
    pairs: Any = batch.rows
    lengths = [sum(len(turn.tokens) for turn in pair if turn.is_chosen == side) for pair in pairs for side in (1, 0)]
    return torch.stack([reply.sum() for reply in logprobs.split(lengths)]).view(-1, 2)
