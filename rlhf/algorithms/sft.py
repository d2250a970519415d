"""Supervised fine-tuning: the mean negative log-prob of the assistant's tokens, in every one of its turns."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from classic.runtime.errors import UserError
from classic.runtime.trainer import Rows
from classic.runtime.verdict import Comparison, compare
from rlhf.algorithms.base import Inputs, pretrained_model
from rlhf.algorithms.offline import OfflineTrainer, load_data, scores
from rlhf.cluster import Cluster
from rlhf.config import SFTConfig
from rlhf.data.example import Example
from rlhf.dispatcher import Measures
from rlhf.group import Unit
from rlhf.model.chat import Codec
from rlhf.model.policy import Policy


def assistant_turns(codec: Codec, example: Example) -> Unit:
    """Each turn as a continuation of what the model would have been shown. The pack joins them up again."""
    messages = example.answered(example.replies[0])
    if any("tool_calls" in message for message in messages):
        raise UserError(f"{example.place}: SFT on tool calls is not supported. Write them into the content.")
    if not any(message["content"] for message in example.prompt):  # running text is no conversation
        codec = replace(codec, raw_text=True)
    return [
        codec.continuation(messages[:index], message["content"], example.place)
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index
    ]


class SFT(OfflineTrainer):
    shown = ("loss",)
    goals = ("loss",)
    encode = staticmethod(assistant_turns)

    def __init__(self, config: SFTConfig, cluster: Cluster, inputs: Inputs) -> None:
        pretrained = pretrained_model(config, inputs)
        codec, data = load_data(config, inputs, pretrained, "completions", assistant_turns)
        self.policy = Policy(pretrained, codec, config, cluster, with_reference=False)
        super().__init__(config, cluster, data, codec, self.policy.network)

    def terms_in(self, units: Sequence[Unit]) -> int:
        return sum(len(turn.tokens) for unit in units for turn in unit)

    def measure(self, units: Sequence[Unit], constants: Tensor) -> Measures:
        logprobs = self.network.logprobs([turn for unit in units for turn in unit])
        tokens = [self.terms_in([unit]) for unit in units]
        return {"loss": -torch.stack([each.sum() for each in logprobs.split(tokens)]), "tokens": torch.tensor(tokens)}

    def compare(self, before: Rows, after: Rows) -> list[Comparison]:
        old, new = (scores(rows, "loss").tolist() for rows in (before, after))
        return compare("loss", old, new, "prompts", self.data.held_out.prompt_keys, scores(after, "tokens"))
