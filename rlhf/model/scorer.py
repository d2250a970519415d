"""A sequence classifier as a reward model: a decoder on the packed path, or an encoder on the stock one."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from classic.runtime.system.seeding import seeded
from rlhf.config import TrainConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.templates import for_new_reward_model
from rlhf.model.kernels.layers import use_fp32
from rlhf.model.loading import Pretrained
from rlhf.model.network import Network
from rlhf.model.parity import PROBE_TEXT, Measure
from rlhf.model.preparing import make_read_only, prepare, shard, storage_dtype
from rlhf.types import Continuation, Tokens

_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
_CROSS_ENCODER_NAMES = ("cross-encoder/", "rerank", "reward-model-deberta", "reward-model-electra")


def reads_text_pairs(pretrained: Pretrained) -> bool:
    """Whether a classifier is a cross-encoder, which was trained on the prompt and the reply as two texts."""
    config = pretrained.config
    if hasattr(config, "text_pair"):  # Our exports say.
        return config.text_pair
    if not pretrained.is_encoder or not pretrained.is_classifier or pretrained.is_our_export:
        return False
    name = config.name_or_path.lower()
    return any(hasattr(config, key) for key in _CROSS_ENCODER_KEYS) or any(map(name.__contains__, _CROSS_ENCODER_NAMES))


def reward_chat_format(chat_format: ChatFormat, pretrained: Pretrained) -> ChatFormat:
    """How `rlhf reward` encodes texts. A model that is a reward model already is read as it was trained."""
    if reads_text_pairs(pretrained):
        return replace(chat_format, raw_text=True, text_pair=True)
    return chat_format if pretrained.is_reward_model else for_new_reward_model(chat_format)


class Scorer:
    def __init__(
        self,
        model: PreTrainedModel,
        chat_format: ChatFormat,
        distributed: Distributed,
        trained_by: TrainConfig | None = None,
    ) -> None:
        self.chat_format, self.is_decoder, self.has_new_head = chat_format, hasattr(model, "score"), False
        self._pad = model.config.get_text_config().pad_token_id
        measure: Measure = Network.states
        if not self.is_decoder:  # An encoder's head runs inside it, and may need the tokens that end a text.
            model.float()
            measure = lambda network, _: self._pooled(network, [chat_format.tokenizer.encode(PROBE_TEXT)])  # noqa: E731
        self.network = prepare(
            model,
            distributed.device,
            distributed.dtype,
            measure,
            tokenizer=chat_format.tokenizer,
            trained_by=trained_by,
        )
        for layer in _head_layers(model):
            use_fp32(layer)  # Two close scores would round to a tie in half precision.
        if not trained_by:
            make_read_only(self.network)

    @classmethod
    def trained(cls, pretrained: Pretrained, chat_format: ChatFormat, distributed: Distributed) -> "Scorer":
        return cls(pretrained.load(AutoModelForSequenceClassification, distributed.dtype), chat_format, distributed)

    @classmethod
    def trainable(
        cls, pretrained: Pretrained, chat_format: ChatFormat, config: TrainConfig, distributed: Distributed
    ) -> "Scorer":
        """With one output. A reward model keeps its head; any other model gets one that starts at 0."""
        keeps_head = pretrained.is_reward_model
        with seeded(config.seed):
            stored_in = storage_dtype(config, distributed.dtype)
            model = pretrained.load(AutoModelForSequenceClassification, stored_in, new_head=not keeps_head)
        scorer = cls(model, chat_format, distributed, config)
        layers = _head_layers(model)
        for layer in layers:
            layer.requires_grad_(True)
        if not keeps_head:
            scorer.has_new_head = True
            # Stock transformers finds the last token by the pad id, so the model and its tokenizer must agree on one.
            tokenizer = chat_format.tokenizer
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            scorer._pad = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
            for weight in layers[-1].parameters():
                nn.init.zeros_(weight)
        scorer.network = shard(distributed, scorer.network)
        return scorer

    def logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """→ [B, labels] in fp32."""
        if self.is_decoder:
            return self.network.model.score(self.features(sequences))
        return self._pooled(self.network, sequences)

    def _pooled(self, encoder: Network, sequences: Sequence[Tokens]) -> Tensor:
        """An encoder pools in its own way."""
        tokens, mask = encoder.pad(sequences, self._pad or 0)
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if self.chat_format.text_pair and "token_type_ids" in self.chat_format.tokenizer.model_input_names:
            separators = (tokens == self.chat_format.tokenizer.sep_token_id).long()
            inputs["token_type_ids"] = (separators.cumsum(1) > separators).long()  # 1 after the first separator
        with encoder.autocast():
            return encoder.whole_model(**inputs).logits.float()

    def features(self, sequences: Sequence[Tokens]) -> Tensor:
        """A decoder's state at its last token that is not the pad, where stock transformers reads it. → [B, H]."""
        ends = [next((end for end in range(len(each), 1, -1) if each[end - 1] != self._pad), 1) for each in sequences]
        texts = [Continuation.after(each[:end]) for each, end in zip(sequences, ends, strict=True)]
        return self.network.states(texts).float()

    def values(self, continuations: Sequence[Continuation]) -> Tensor:
        """As a critic: the score of all that comes before each token. → [N]."""
        return self.network.model.score(self.network.states(continuations).float()).squeeze(1)


def _head_layers(model: PreTrainedModel) -> list[nn.Module]:
    trunk = set(model.base_model.modules())
    return [each for each in model.modules() if isinstance(each, nn.Linear) and each not in trunk]
