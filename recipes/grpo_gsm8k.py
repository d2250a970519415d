"""GRPO on maths word problems. Copy it and edit it; it takes every flag of `rlhf grpo`.

accelerate launch recipes/grpo_gsm8k.py [--model M] [--data D] [--steps N] ...
"""

from pathlib import Path
from typing import Any

import rlhf

ASK_FOR_MARK = 'Think step by step, and give the final answer after "####".'

# LoRA rank, batch, learning rate and steps are those of verl's published run, which reached 54.3%.
GPU: dict[str, Any] = {
    "model": "Qwen/Qwen2.5-0.5B-Instruct",
    "data": "openai/gsm8k:main",
    "prompt_suffix": ASK_FOR_MARK,
    "reward": ["gsm8k"],
    "lora_rank": 32,
    "lr": 3e-5,
    "prompts_per_step": 64,
    "group_size": 5,
    "steps": 116,
    "max_new_tokens": 512,
    "kl_coef": 0.001,
    "eval_limit": 1319,
}
# A 135M model gets next to nothing right on GSM8K, which leaves it nothing to learn from.
CPU: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    # Left alone, this model talks itself out of right answers. Shorter replies are also quicker to train on.
    "reward": ["gsm8k", "brevity=0.25"],
    "lora_rank": 8,
    "lr": 4e-4,
    "anneal_lr": True,
    "prompts_per_step": 8,
    "group_size": 8,
    "steps": 32,
    "max_new_tokens": 256,
    "temperature": 0.7,
    "kl_coef": 0.0,
}
# Problems that take several steps need room, so brevity is not rewarded. Nor is the mark asked for: with
# ASK_FOR_MARK, a quarter of SmolLM2-360M's replies never end, and it gets fewer right.
CPU_OTHER_DATA: dict[str, Any] = CPU | {
    "reward": ["gsm8k"],
    "lr": 2e-4,
    "prompts_per_step": 12,
    "max_new_tokens": 400,
    "eval_limit": 1319,
}


def main() -> None:
    word_problems = rlhf.bundled_data("word_problems")
    config = rlhf.parse_flags(rlhf.GRPOConfig, data=word_problems, **CPU)
    on_gpu = rlhf.device_of(config) != "cpu"
    if on_gpu:
        config = rlhf.parse_flags(rlhf.GRPOConfig, **GPU)
    bundled = Path(config.data).resolve() == Path(word_problems).resolve()
    if not on_gpu and not bundled:
        config = rlhf.parse_flags(rlhf.GRPOConfig, **CPU_OTHER_DATA)
    problems = "the bundled easy word problems (not GSM8K)" if bundled else config.data
    rlhf.say(f"{'GPU' if on_gpu else 'CPU'} preset: {config.model} on {problems}.")
    rlhf.grpo(config)


if __name__ == "__main__":
    with rlhf.friendly_errors():
        main()
