"""The `rlhf` command."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from classic.runtime.cli import dispatch, named_positionals, parse_flags
from rlhf import api
from rlhf.config import DataConfig, GRPOConfig, ScoreConfig


def grpo(args: list[str]) -> None:
    """fine-tune a model against a reward, with GRPO or one of its variants"""
    api.grpo(parse_flags(GRPOConfig, args, prog="rlhf grpo"))


def data(args: list[str]) -> None:
    """print rows as the trainers read them"""
    _print_lines(api.read_data(parse_flags(DataConfig, named_positionals("--data", args), prog="rlhf data")))


def score(args: list[str]) -> None:
    """print the reward of each row"""
    _print_lines(api.score(parse_flags(ScoreConfig, args, prog="rlhf score")))


def main(args: Sequence[str] | None = None) -> None:
    dispatch("rlhf", {"grpo": grpo, "data": data, "score": score}, args)


def _print_lines(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        print(json.dumps(row, default=str))
