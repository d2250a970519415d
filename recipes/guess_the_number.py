"""Teach a model to use feedback: it has four guesses at a digit, and is told "Higher." or "Lower." after each.

python recipes/guess_the_number.py [--seed N] [--out FOLDER] ...    It takes every flag of `rlhf grpo`.
"""

import random
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

import rlhf
from rlhf.rollout.episodes.games import GuessTheNumber

SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "env": "guess-the-number",
    "max_new_tokens": 4,
    "prompts_per_step": 24,
    "group_size": 6,
    "steps": 32,
    "lr": 3e-4,
    "anneal_lr": True,
    "kl_coef": 0.0,
}
# A turn takes 5 tokens with this chat template, and 14 with the model's own. It is saved with the model.
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"


def random_game(seed: int) -> dict[str, Any]:
    """Guesses that ignore the hints. They teach the model to answer with a digit, and nothing of how to play."""
    game, draw = GuessTheNumber(), random.Random(f"guesses {seed}")
    (text, _), is_over, messages = game.reset(seed), False, []
    while not is_over:
        guess = str(draw.randrange(10))
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": guess}]
        text, _, is_over, _, _ = game.step(guess)
    return {"messages": messages}


def main() -> None:
    config = rlhf.parse_flags(rlhf.GRPOConfig, **SETTINGS)
    warm_up = rlhf.SFTConfig(
        model=config.model,
        out=config.out and f"{config.out}-sft",
        seed=config.seed,
        resume=config.resume,
        batch_size=8,
        lr=5e-4,
        eval_limit=0,
    )
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    tokenizer.chat_template = TEMPLATE
    start = rlhf.sft(warm_up, tokenizer=tokenizer, data=[random_game(seed) for seed in range(96)])
    rlhf.grpo(replace(config, model=str(start.model)))


if __name__ == "__main__":
    with rlhf.friendly_errors():
        main()
