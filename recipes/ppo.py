"""PPO against a reward model, such as the run folder of recipes/reward_model.py.

accelerate launch recipes/ppo.py --reward RUN [--model M] [--data D] ...

It takes every flag of `rlhf ppo`.
"""

from typing import Any

import rlhf

DEFAULTS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "data": rlhf.bundled_data("reviews"),
    "steps": 25,
    "lr": 3e-4,
    "max_new_tokens": 20,
    "eval_temperature": 1.0,  # greedy distilgpt2 repeats itself
    "unfinished_penalty": 0.0,  # it continues a text, so a reply is not meant to end
}

if __name__ == "__main__":
    with rlhf.friendly_errors():
        rlhf.ppo(rlhf.parse_flags(rlhf.PPOConfig, **DEFAULTS))
