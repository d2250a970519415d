"""DPO: from preference pairs straight to a policy, with no reward model.

accelerate launch recipes/dpo.py [--model M] [--data YOUR_FILE] ...

It takes every flag of `rlhf dpo`.
"""

from typing import Any

import rlhf

DEFAULTS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "data": rlhf.bundled_data("reviews"),
    "lr": 2e-4,
}

if __name__ == "__main__":
    with rlhf.friendly_errors():
        rlhf.dpo(rlhf.parse_flags(rlhf.DPOConfig, **DEFAULTS))
