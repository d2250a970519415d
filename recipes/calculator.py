"""Teach a model to use a calculator: a short SFT shows it how to call one, and GRPO teaches it what to ask.

python recipes/calculator.py [--seed N] [--out FOLDER] ...    It takes every flag of `rlhf grpo`.
"""

import operator
import random
import re
from dataclasses import replace
from typing import Any

from transformers.utils import get_json_schema

import rlhf

SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward": ["gsm8k"],
    "max_new_tokens": 64,
    "max_turns": 2,
    "prompts_per_step": 6,
    "group_size": 4,
    "steps": 10,
    "lr": 6e-4,
    "anneal_lr": True,
    "kl_coef": 0.0,
    "eval_limit": 100,
}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# The demonstrations have only the first wording of each.
WORDINGS = {
    "+": [
        "What is {a} plus {b}?",
        "A town of {a} people gains {b} more. How many live there now?",
        "Find the sum of {a} and {b}.",
    ],
    "-": [
        "What is {a} minus {b}?",
        "A shop has {a} nails and sells {b}. How many are left?",
        "Take {b} away from {a}.",
    ],
    "*": [
        "What is {a} times {b}?",
        "There are {a} boxes with {b} pins in each. How many pins are there?",
        "Find the product of {a} and {b}.",
    ],
}


def calculate(expression: str) -> int:
    """Add, subtract or multiply two whole numbers.

    Args:
        expression: The numbers, with +, - or * between them.
    """
    if not (parts := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)):
        raise ValueError("Give two whole numbers, with +, - or * between them.")
    return OPERATIONS[parts[2]](int(parts[1]), int(parts[3]))


def problem(seed: str, wordings: int = 3) -> dict[str, Any]:
    draw = random.Random(seed)
    sign, a, b = draw.choice([*OPERATIONS]), draw.randrange(10_000, 100_000), draw.randrange(1_000, 10_000)
    question, expression = draw.choice(WORDINGS[sign][:wordings]).format(a=a, b=b), f"{a} {sign} {b}"
    return {"prompt": question, "answer": calculate(expression), "expression": expression}


def demonstration(row: dict[str, Any]) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": row["expression"]}}}
    messages = [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": str(row["answer"])},
        {"role": "assistant", "content": f"The answer is {row['answer']}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def main() -> None:
    config = rlhf.parse_flags(rlhf.GRPOConfig, **SETTINGS)
    train, held_out = ([problem(f"{split} {number}") for number in range(1000)] for split in ("train", "test"))
    # On its own, the model gets room to work the sums out.
    alone = rlhf.EvalConfig(model=config.model, reward=("gsm8k",), eval_limit=config.eval_limit, max_new_tokens=256)
    accuracies = {"with no tool": rlhf.evaluate(alone, data=held_out)["accuracy"]}

    warm_up = rlhf.SFTConfig(
        model=config.model,
        out=config.out and f"{config.out}-sft",
        seed=config.seed,
        resume=config.resume,
        batch_size=4,
        lr=1e-3,
        eval_limit=0,
    )
    start = rlhf.sft(warm_up, data=[demonstration(problem(f"shown {number}", wordings=1)) for number in range(40)])
    run = rlhf.grpo(replace(config, model=str(start.model)), data=train, eval_data=held_out, tools=[calculate])
    accuracies |= {"after SFT": run.summary["before"]["accuracy"], "after GRPO": run.summary["after"]["accuracy"]}
    rlhf.say("Right on the held-out problems: " + ", ".join(f"{each:.0%} {when}" for when, each in accuracies.items()))


if __name__ == "__main__":
    with rlhf.friendly_errors():
        main()
