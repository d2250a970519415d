"""Random models of every supported family, and a tokenizer, that need no download. The tests use them too."""

import string
from typing import Any

from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from classic.runtime.system.seeding import seeded

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
VOCABULARY = [*SPECIAL, *string.digits, *string.ascii_letters, *string.punctuation, " ", "\n"]
STOP = SPECIAL.index("</s>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

# Windows are shorter than the test sequences, and caps low enough to bite.
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAST_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": _WINDOW | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 5},
    "gemma2": _WINDOW | {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOW | {"head_dim": 8},
    "phi3": {"sliding_window": 5},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5, "embedding_multiplier": 2.0},
    "cohere": {"logit_scale": 0.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
}
STOCK_FAMILIES: dict[str, dict[str, Any]] = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "mamba": {"state_size": 4},
}


def tiny_model(family: str = "llama", seed: int = 0, **changes: Any) -> PreTrainedModel:
    shape = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # large enough that a wrong mask or position shows
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": STOP,
    }
    config = AutoConfig.for_model(family, **shape | (FAST_FAMILIES | STOCK_FAMILIES).get(family, {}) | changes)
    with seeded(seed):
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def tiny_tokenizer(*, chat: bool = True) -> PreTrainedTokenizerFast:
    """A token a character. It adds a BOS, and so does its chat template."""
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(ids, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Fuse()
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE if chat else None, **names)
