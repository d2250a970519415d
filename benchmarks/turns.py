"""python -m benchmarks.turns: how the time of a GRPO step grows with the turns in an episode."""

import tempfile
from functools import partial
from typing import Any

import tyro

import rlhf
from benchmarks.harness import Options
from benchmarks.trl_peer import our_steps


class Talk:
    """It lasts a fixed number of turns, and its rewards differ within every group."""

    def __init__(self, turns: int) -> None:
        self.turns = turns

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.turn = 0
        return f"Tell me a story about the number {seed % 100}.", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        return "Go on.", len(text), self.turn == self.turns, False, {}


def main(model: str = Options.model) -> None:
    for turns in (2, 5, 10, 20):
        with tempfile.TemporaryDirectory() as out:
            config = rlhf.GRPOConfig(
                model=model, out=out, steps=2, prompts_per_step=2, group_size=4, max_new_tokens=8, eval_limit=0
            )
            (step,) = our_steps(rlhf.grpo(config, env=partial(Talk, turns)).path)
        print(f"{turns} turns: {step['seconds']:.1f} s a step, {step['seconds'] / turns:.2f} s a turn", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
