"""python -m benchmarks.null: how often is the verdict "better" when there is nothing to learn?

Each run is real, on a two-layer model. Its reward is noise that is fixed for each reply, or its learning rate is 0.
"""

import io
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tyro

import rlhf
from benchmarks.tiny import tiny_model, tiny_tokenizer
from classic.parallel import in_parallel

PROMPTS = 200
SETTINGS: dict[str, Any] = {"model": "tiny", "eval_share": 0.2, "lora_rank": 0}
ONLINE: dict[str, Any] = SETTINGS | {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 4, "kl_coef": 0}


@dataclass(frozen=True)
class Options:
    runs: int = 200
    """For each route and each kind of null."""


def noise(seed: int, offset: float = 0) -> Callable[..., list[float]]:
    def reward(prompts: list[str], completions: list[str], **_: object) -> list[float]:
        return [offset + random.Random(f"{seed} {each}").random() for each in zip(prompts, completions, strict=True)]

    return reward


def outcomes(seed: int, lr: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """The verdict by each route."""
    coin = random.Random(seed)
    labels = [coin.sample(["ab", "ba"], 2) for _ in range(PROMPTS)]
    # Each prompt is there twice, in two spellings, with a label that can only be learned by heart.
    rows = [
        {"prompt": spell(f"q {number}"), "chosen": chosen, "rejected": rejected}
        for number, (chosen, rejected) in enumerate(labels, seed * PROMPTS)
        for spell in (str.lower, str.upper)
    ]

    def grpo(out: str, offset: float = 0, **settings: Any) -> dict[str, Any]:
        config = replace(rlhf.GRPOConfig(**ONLINE, out=out, seed=seed, lr=lr, steps=4), **settings)
        return dict(rlhf.grpo(config, data=rows, reward=noise(seed, offset)).summary["verdict"])

    yield "plain", grpo("plain")
    against_base = rlhf.EvalConfig(model="plain/model", baseline="tiny", max_new_tokens=4)
    yield "eval --baseline, on the training file", rlhf.evaluate(against_base, data=rows, reward=noise(seed))["verdict"]
    yield "resumed, with 10 added to the reward", grpo("plain", 10, steps=6, resume=True)
    yield "--export-best, of 8", grpo("best", steps=8, eval_every=1, export_best=True)
    shared: dict[str, Any] = SETTINGS | {"seed": seed, "lr": lr, "batch_size": 64, "epochs": 2}
    rlhf.sft(replace(rlhf.SFTConfig(**shared), out="sft", eval_share=0.1), data=rows)
    yield (
        "sft and then dpo on one file",
        rlhf.dpo(replace(rlhf.DPOConfig(**shared), model="sft"), data=rows).summary["verdict"],
    )


def trial(seed: int, lr: float) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stderr(io.StringIO()):
        model = tiny_model(seed=seed)
        model.generation_config.eos_token_id = list(range(2, 40))  # Most replies end by themselves.
        model.save_pretrained("tiny")
        tiny_tokenizer().save_pretrained("tiny")
        return {route: verdict["outcome"] for route, verdict in outcomes(seed, lr)}


def main(options: Options) -> None:
    for name, lr in (("noise", 1e-2), ("a learning rate of 0", 0.0)):
        trials = list(in_parallel([partial(trial, seed, lr) for seed in range(options.runs)]))
        for route in trials[0]:
            counts = {
                outcome: [each[route] for each in trials].count(outcome) for outcome in ("better", "worse", "unknown")
            }
            print(f"{name}, {route}: {counts} of {options.runs}", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
