"""Post-train Hugging Face language models, on the cores of `classic`."""

from classic.runtime.cli import friendly_errors, parse_flags
from classic.runtime.errors import UserError
from classic.runtime.terminal import say
from rlhf.api import dpo, grpo, ppo, read_data, reward, score, sft
from rlhf.config import DataConfig, DPOConfig, GRPOConfig, PPOConfig, RewardConfig, ScoreConfig, SFTConfig

__all__ = [
    "DPOConfig",
    "DataConfig",
    "GRPOConfig",
    "PPOConfig",
    "RewardConfig",
    "SFTConfig",
    "ScoreConfig",
    "UserError",
    "dpo",
    "friendly_errors",
    "grpo",
    "parse_flags",
    "ppo",
    "read_data",
    "reward",
    "say",
    "score",
    "sft",
]
