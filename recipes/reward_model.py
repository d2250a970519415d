"""Train a reward model. On the bundled pairs, it learns to prefer positive reviews.

accelerate launch recipes/reward_model.py [--model M] [--data YOUR_FILE] ...

It takes every flag of `rlhf reward`.
"""

from typing import Any

import rlhf

DEFAULTS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "data": rlhf.bundled_data("reviews"),
    "batch_size": 16,
    "lr": 3e-4,
}

if __name__ == "__main__":
    with rlhf.friendly_errors():
        rlhf.reward(rlhf.parse_flags(rlhf.RewardConfig, **DEFAULTS))
