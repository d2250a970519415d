"""The language model being trained, with its tokenizer and the reference that it started from."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from rlhf.config import TrainConfig
from rlhf.group import Continuation
from rlhf.learner import Cluster
from rlhf.model.chat import Codec
from rlhf.model.loading import ModelSource, load_model
from rlhf.model.network import Network
from rlhf.model.training import export_model, make_trainable, prepare, storage_dtype


def stop_tokens(network: Network, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """The stop ids, which are all that a rollout takes from a checkpoint's generation settings."""
    configured = network.model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list | tuple) else [configured]
    return frozenset({*listed, tokenizer.eos_token_id} - {None})


class Policy:
    """A causal language model, ready to sample from and to train."""

    def __init__(
        self,
        source: ModelSource,
        codec: Codec,
        config: TrainConfig,
        cluster: Cluster,
        *,
        with_reference: bool = True,
    ) -> None:
        self.codec = codec
        model = load_model(source, AutoModelForCausalLM, storage_dtype(config, cluster.dtype))
        self.network = prepare(model, cluster.device, cluster.dtype)
        stops = stop_tokens(self.network, codec.tokenizer)
        if (end_of_turn := codec.end_of_turn()) not in (None, *stops):
            model.generation_config.eos_token_id = [*sorted(stops), end_of_turn]
        self._frozen_copy = None
        if with_reference and config.lora_rank == 0:
            self._frozen_copy = copy.deepcopy(self.network)
        self._adapted = make_trainable(self.network, config)

    @torch.no_grad()
    def reference_logprobs(self, continuations: Sequence[Continuation], temperature: float = 1.0) -> Tensor:
        """Log-probs from before training. Under LoRA that is the same weights with the adapters off."""
        if self._adapted:
            with self._adapted.disable_adapter():
                return self.network.logprobs(continuations, temperature)
        assert self._frozen_copy, "built without a reference"
        return self._frozen_copy.logprobs(continuations, temperature)

    def export(self, folder: Path) -> None:
        export_model(self.network, self._adapted, folder)
        self.codec.tokenizer.save_pretrained(folder)
