"""DPO (Rafailov et al. 2023): Bradley-Terry on the implicit reward β log(current / reference)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from classic.core.preference import bradley_terry
from rlhf.config import DPOConfig
from rlhf.data.example import Example
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.model.chat import views
from rlhf.model.chat.format import ChatFormat
from rlhf.model.policy import Policy
from rlhf.training.engine import Outputs
from rlhf.training.offline import OfflineTrainer, load_data
from rlhf.training.trainer import Inputs, pretrained_model
from rlhf.types import Continuation, Unit

_UNKNOWN = 1.0  # which no log-prob is


@dataclass(frozen=True)
class ReplyTurn(Continuation):
    """One of the assistant's turns in a reply. A reply that calls tools has several."""

    is_chosen: bool


def both_replies(chat_format: ChatFormat, example: Example) -> Unit:
    chosen, rejected = (map(chat_format.continuation, turns) for turns in views.turns_by_reply(chat_format, example))
    return [ReplyTurn(turn.prompt, turn.tokens, side is chosen) for side in (chosen, rejected) for turn in side]


class DPO(OfflineTrainer):
    encode = staticmethod(both_replies)

    def __init__(self, config: DPOConfig, distributed: Distributed, inputs: Inputs) -> None:
        pretrained = pretrained_model(config, inputs)
        chat_format, data = load_data(config, inputs, pretrained, views.DPO, both_replies)
        self.policy = Policy(pretrained, chat_format, config, distributed)
        super().__init__(config, distributed, data, chat_format, self.policy.network)
        # The reference's log-probs of each row's two replies, so that no later epoch or evaluation computes them.
        self.references = {name: torch.full((len(getattr(data, name)), 2), _UNKNOWN) for name in ("train", "held_out")}

    @torch.no_grad()
    def constants(self, table: ExampleTable, rows: list[int], units: Sequence[Unit]) -> Tensor:
        known = self.references["train" if table is self.data.train else "held_out"]
        if new := [index for index, row in enumerate(rows) if known[row, 0] == _UNKNOWN]:
            pairs = [units[index] for index in new]
            found = self.engine.run(
                pairs, lambda batch: {"reference": _totals(self.policy.reference_logprobs, pairs[batch])}
            )
            known[[rows[index] for index in new]] = found["reference"]
        return known[rows]

    def measure(self, units: Sequence[Unit], constants: Tensor) -> Outputs:
        chosen, rejected = self.config.beta * (_totals(self.network.logprobs, units) - constants).T
        return {"loss": bradley_terry(chosen, rejected), "chosen": chosen, "rejected": rejected}

    def state_dict(self) -> dict[str, Any]:
        # Computed again, they would round differently.
        return super().state_dict() | {"reference_logprobs": self.references}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.references |= {name: known.clone() for name, known in state.get("reference_logprobs", {}).items()}


def _totals(logprobs_of: Callable[[list[Continuation]], Tensor], pairs: Sequence[Any]) -> Tensor:
    """The log-prob of each whole reply. → [B, 2]."""
    lengths = [sum(len(turn.tokens) for turn in pair if turn.is_chosen == side) for pair in pairs for side in (1, 0)]
    by_reply = logprobs_of([turn for pair in pairs for turn in pair]).split(lengths)
    return torch.stack([each.sum() for each in by_reply]).view(-1, 2)
