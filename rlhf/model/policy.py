"""The language model being trained, with its tokenizer and the reference that it started from."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from rlhf.config import OfflineConfig, TrainConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.chat.format import ChatFormat
from rlhf.model.loading import Pretrained
from rlhf.model.lora import adapters_off, adapters_zeroed
from rlhf.model.network import Network
from rlhf.model.preparing import make_read_only, prepare, shard, storage_dtype
from rlhf.types import Continuation

# Rows this close together, as a share of the usual distance between two, were never trained apart.
_UNTRAINED_DISTANCE = 0.02


def stop_tokens(network: Network, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """The stop ids, which are all that a rollout takes from a checkpoint's generation settings."""
    return _stop_ids(network.model, tokenizer)


def _stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list | tuple) else [configured]
    return frozenset({*listed, tokenizer.eos_token_id} - {None})


def load_causal_lm(
    pretrained: Pretrained, chat_format: ChatFormat, distributed: Distributed, trained_by: TrainConfig | None = None
) -> Network:
    """A language model that stops where its chat template ends a turn."""
    model = pretrained.load(AutoModelForCausalLM, storage_dtype(trained_by, distributed.dtype))
    stops = _stop_ids(model, chat_format.tokenizer)
    if added := set(chat_format.tokenizer.convert_tokens_to_ids(chat_format.stop_tokens)) - stops:
        model.generation_config.eos_token_id = [*sorted(stops), *sorted(added)]
    if isinstance(trained_by, OfflineConfig) and trained_by.lora_rank and chat_format.end_of_turn:
        _make_end_of_turn_learnable(model, chat_format)
    if trained_by and hasattr(pretrained.config, "vision_config") and not hasattr(model.config, "vision_config"):
        say(f"Only the language model is trained and exported, as a {type(model).__name__} with no vision tower.")
    network = prepare(
        model, distributed.device, distributed.dtype, tokenizer=chat_format.tokenizer, trained_by=trained_by
    )
    return network if trained_by else make_read_only(network)


@torch.no_grad()
def _make_end_of_turn_learnable(model: PreTrainedModel, chat_format: ChatFormat) -> None:
    """In a base model, the chat tokens' output rows are often untrained and all but equal.

    LoRA leaves those rows alone, so it could never make the end of turn likelier than the rest, and the model
    would not learn to stop. The row is started from that of a stop token that was trained.
    """
    rows, stops = model.get_output_embeddings().weight, sorted(_stop_ids(model, chat_format.tokenizer))

    def is_untrained(token: int) -> bool:
        distances = torch.cat([(part.float() - rows[token].float()).norm(dim=1) for part in rows.split(4096)])
        distances[stops] = torch.inf
        return bool(distances.min() < _UNTRAINED_DISTANCE * distances.median())

    if not is_untrained(end_of_turn := chat_format.tokenizer.convert_tokens_to_ids(chat_format.end_of_turn)):
        return
    if (trained := next((token for token in stops if not is_untrained(token)), None)) is None:
        raise UserError(
            f"The model was never trained on {chat_format.end_of_turn}, and LoRA cannot teach it to stop there. "
            "Add --lora-rank 0 or --raw-text, or start from the model's instruction-tuned version."
        )
    rows[end_of_turn] = rows[trained]
    name = chat_format.tokenizer.convert_ids_to_tokens(trained)
    say(f"The model was never trained on {chat_format.end_of_turn}, so that token starts as a copy of {name}.")


class Policy:
    """A causal language model, ready to sample from and to train."""

    def __init__(
        self,
        pretrained: Pretrained,
        chat_format: ChatFormat,
        config: TrainConfig,
        distributed: Distributed,
        *,
        with_reference: bool = True,
    ) -> None:
        self.pretrained, self.chat_format = pretrained, chat_format
        network = load_causal_lm(pretrained, chat_format, distributed, config)
        self._frozen_copy = None
        if with_reference and config.lora_rank == 0:
            self._frozen_copy = shard(distributed, make_read_only(copy.deepcopy(network), sharded=distributed.shards))
        self.network = shard(distributed, network)

    @torch.no_grad()
    def reference_logprobs(self, continuations: Sequence[Continuation], temperature: float = 1.0) -> Tensor:
        """Log-probs from before training. Under LoRA that is the same weights with the adapters off."""
        if self._frozen_copy:
            return self._frozen_copy.logprobs(continuations, temperature)
        with adapters_off(self.network.model):
            return self.network.logprobs(continuations, temperature)

    @contextmanager
    def as_it_started(self) -> Iterator[Network]:
        """The model from before training, to sample from."""
        with adapters_zeroed(self.network.model):
            yield self._frozen_copy or self.network
