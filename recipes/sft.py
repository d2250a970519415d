"""Supervised fine-tuning. Given preference pairs, it learns from the chosen replies.

accelerate launch recipes/sft.py [--model M] [--data YOUR_FILE] ...

It takes every flag of `rlhf sft`.
"""

from typing import Any

import rlhf

DEFAULTS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "data": rlhf.bundled_data("reviews"),
    "batch_size": 32,
}

if __name__ == "__main__":
    with rlhf.friendly_errors():
        rlhf.sft(rlhf.parse_flags(rlhf.SFTConfig, **DEFAULTS))
