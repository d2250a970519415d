"""The language model being trained, with its tokenizer and the reference that it started from."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from rlhf.cluster import Cluster
from rlhf.config import TrainConfig
from rlhf.group import Continuation
from rlhf.model.chat import Codec
from rlhf.model.layers import adapters_off
from rlhf.model.loading import Pretrained
from rlhf.model.network import Network
from rlhf.model.training import make_read_only, prepare, spread_over, storage_dtype


def stop_tokens(network: Network, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """The stop ids, which are all that a rollout takes from a checkpoint's generation settings."""
    configured = network.model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list | tuple) else [configured]
    return frozenset({*listed, tokenizer.eos_token_id} - {None})


def load_writer(
    pretrained: Pretrained, codec: Codec, cluster: Cluster, trained_by: TrainConfig | None = None
) -> Network:
    """A language model that stops where its chat template ends a turn."""
    model = pretrained.load(AutoModelForCausalLM, storage_dtype(trained_by, cluster.dtype))
    network = prepare(model, cluster.device, cluster.dtype, tokenizer=codec.tokenizer, trained_by=trained_by)
    stops = stop_tokens(network, codec.tokenizer)
    if (end_of_turn := codec.end_of_turn()) not in (None, *stops):
        network.model.generation_config.eos_token_id = [*sorted(stops), end_of_turn]
    return network if trained_by else make_read_only(network)


class Policy:
    """A causal language model, ready to sample from and to train."""

    def __init__(
        self,
        pretrained: Pretrained,
        codec: Codec,
        config: TrainConfig,
        cluster: Cluster,
        *,
        with_reference: bool = True,
    ) -> None:
        self.codec = codec
        network = load_writer(pretrained, codec, cluster, config)
        self._frozen_copy = None
        if with_reference and config.lora_rank == 0:
            self._frozen_copy = spread_over(cluster, make_read_only(copy.deepcopy(network), sharded=cluster.shards))
        self.network = spread_over(cluster, network)

    @torch.no_grad()
    def reference_logprobs(self, continuations: Sequence[Continuation], temperature: float = 1.0) -> Tensor:
        """Log-probs from before training. Under LoRA that is the same weights with the adapters off."""
        if self._frozen_copy:
            return self._frozen_copy.logprobs(continuations, temperature)
        with adapters_off(self.network.model):
            return self.network.logprobs(continuations, temperature)
