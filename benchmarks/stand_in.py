"""A random model with the shape of the GPU recipe's, and prompts for it, so that timing a GPU needs no download."""

import math
import random
import string
from typing import Any

import torch
from transformers import PreTrainedModel

from benchmarks.tiny import STOP, tiny_model

QWEN_05B: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "layer_types": ["full_attention"] * 24,
    "use_sliding_window": False,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}


@torch.no_grad()
def stand_in_model(usual_length: int, shape: dict[str, Any] = QWEN_05B) -> PreTrainedModel:
    """In bf16, on the GPU if there is one. Each token ends a reply with a probability of about 1 / `usual_length`."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = tiny_model("qwen2", **shape | {"tie_word_embeddings": True})
        text = torch.arange(4 * usual_length).view(2, -1) * 7919 % model.config.vocab_size
    # No block writes to the first feature, so it keeps the embeddings' constant and serves the head as a bias.
    embeddings = model.get_input_embeddings().weight
    embeddings[:, 0] = 1
    for block in model.model.layers:
        block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0
    hidden = model.model(text).last_hidden_state
    shortfall = -math.log(usual_length) - model.lm_head(hidden).log_softmax(-1)[..., STOP].mean()
    embeddings[STOP, 0] += shortfall / hidden[..., 0].mean()
    model.set_attn_implementation("sdpa")
    return model.bfloat16()


def stand_in_prompts(count: int) -> list[dict[str, Any]]:
    """As long as GSM8K's, for a tokenizer with a token per character."""
    draw = random.Random(0)
    texts = ("".join(draw.choices(string.ascii_letters, k=draw.randint(60, 140))) for _ in range(count))
    return [{"prompt": [{"role": "user", "content": text}], "answer": "0"} for text in texts]
