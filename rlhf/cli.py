"""The `rlhf` command."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from classic.runtime.cli import Command, dispatch, named_positionals, parse_flags, report_command
from classic.runtime.logging.terminal import is_main_process, print_results, readable_json
from rlhf import api
from rlhf.config import (
    ChatConfig,
    DPOConfig,
    EvalConfig,
    GRPOConfig,
    PPOConfig,
    PreviewConfig,
    RewardConfig,
    ScoreConfig,
    SFTConfig,
    TrainConfig,
)


def trainer(name: str, settings: type[TrainConfig], train: Callable[[Any], object]) -> Command:
    def command(args: list[str]) -> None:
        train(parse_flags(settings, args, prog=f"rlhf {name}"))

    command.__doc__ = train.__doc__
    return command


def data(args: list[str]) -> None:
    """Print rows as the trainers read them, or as a model would see them."""
    _print_lines(api.read_data(parse_flags(PreviewConfig, named_positionals("--data", args), prog="rlhf data")))


def score(args: list[str]) -> None:
    """Print the reward of each row."""
    _print_lines(api.score(parse_flags(ScoreConfig, args, prog="rlhf score")))


def evaluate(args: list[str]) -> None:
    """Score a model's replies, and compare them with a baseline's."""
    result = api.evaluate(parse_flags(EvalConfig, args, prog="rlhf eval"))
    if is_main_process():
        _print_lines([result])


def chat(args: list[str]) -> None:
    """Talk to a model."""
    api.chat(parse_flags(ChatConfig, named_positionals("--model", args), prog="rlhf chat"))


def main(args: Sequence[str] | None = None) -> None:
    trainers = {
        "grpo": trainer("grpo", GRPOConfig, api.grpo),
        "ppo": trainer("ppo", PPOConfig, api.ppo),
        "reward": trainer("reward", RewardConfig, api.reward),
        "sft": trainer("sft", SFTConfig, api.sft),
        "dpo": trainer("dpo", DPOConfig, api.dpo),
    }
    tools = {"data": data, "score": score, "eval": evaluate, "report": report_command("rlhf"), "chat": chat}
    dispatch("rlhf", trainers | tools, args)


def _print_lines(rows: Iterable[dict[str, Any]]) -> None:
    print_results(map(readable_json, rows))
