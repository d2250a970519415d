"""DPO (Rafailov et al. 2023): Bradley-Terry on the implicit reward β log(current / reference)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from classic.core.preference import bradley_terry
from rlhf.algorithms.base import Inputs, pretrained_model
from rlhf.algorithms.offline import OfflineTrainer, load_data
from rlhf.cluster import Cluster
from rlhf.config import DPOConfig
from rlhf.data.example import Example
from rlhf.group import Unit
from rlhf.model.chat import Codec
from rlhf.model.policy import Policy


def both_replies(codec: Codec, example: Example) -> Unit:
    return [codec.continuation(example.prompt, reply, example.place) for reply in example.replies]


class DPO(OfflineTrainer):
    encode = staticmethod(both_replies)

    def __init__(self, config: DPOConfig, cluster: Cluster, inputs: Inputs) -> None:
        pretrained = pretrained_model(config, inputs)
        codec, data = load_data(config, inputs, pretrained, "pairs", both_replies)
        self.policy = Policy(pretrained, codec, config, cluster)
        super().__init__(config, cluster, data, codec, self.policy.network)

    def measure(self, examples: Sequence[Example], units: Sequence[Unit]) -> dict[str, Tensor]:
        replies = [reply for pair in units for reply in pair]
        reference = self.policy.reference_logprobs(replies)
        log_ratios = (self.network.logprobs(replies) - reference).split([len(reply.tokens) for reply in replies])
        chosen, rejected = self.config.beta * torch.stack([each.sum() for each in log_ratios]).view(-1, 2).T
        return {"loss": bradley_terry(chosen, rejected), "chosen": chosen, "rejected": rejected}
