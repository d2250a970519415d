"""What trainers of a policy on preference pairs share, such as DPO."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.data.example import Example
from rlhf.model.chat import views
from rlhf.model.chat.format import ChatFormat
from rlhf.training.batch import Batch
from rlhf.training.offline import OfflineTrainer
from rlhf.types import Continuation, Unit


@dataclass
class _ReplyTurn(Continuation):
    """One of the assistant's turns in a reply. A reply that calls tools has several."""

    is_chosen: bool


class PairTrainer(OfflineTrainer):
    """Each row is a chosen and a rejected reply. `loss` also outputs their scores, `chosen` and `rejected`."""

    view = views.DPO

    @staticmethod
    def encode(chat_format: ChatFormat, example: Example) -> Unit:
        """The turns of the chosen reply, and then those of the rejected one."""
        sides = zip((True, False), views.turns_by_reply(chat_format, example), strict=True)
        turns = [(chat_format.continuation(turn), is_chosen) for is_chosen, reply in sides for turn in reply]
        return [_ReplyTurn(turn.prompt, turn.tokens, is_chosen) for turn, is_chosen in turns]

    def sum_per_reply(self, per_token: Tensor, batch: Batch) -> Tensor:
        """Such as each reply's log-prob from its tokens'. The chosen reply is in column 0. [N] → [B, 2]."""
        pairs: Any = batch.rows
        lengths = [
            sum(len(turn.tokens) for turn in pair if turn.is_chosen == side) for pair in pairs for side in (1, 0)
        ]
        return torch.stack([reply.sum() for reply in per_token.split(lengths)]).view(-1, 2)
