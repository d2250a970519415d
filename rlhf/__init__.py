"""Post-train Hugging Face language models, on the cores of `classic`."""

from classic.runtime.cli import friendly_errors, parse_flags
from classic.runtime.errors import UserError
from classic.runtime.terminal import say
from rlhf.api import grpo, read_data, score
from rlhf.config import DataConfig, GRPOConfig, ScoreConfig

__all__ = [
    "DataConfig",
    "GRPOConfig",
    "ScoreConfig",
    "UserError",
    "friendly_errors",
    "grpo",
    "parse_flags",
    "read_data",
    "say",
    "score",
]
