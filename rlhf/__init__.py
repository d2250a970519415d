"""Post-train Hugging Face language models, on the cores of `classic`."""

from classic.runtime.cli import friendly_errors, parse_flags
from classic.runtime.config import ReportConfig
from classic.runtime.errors import StopTraining, UserError
from classic.runtime.logging.terminal import say
from classic.runtime.report import write_report as report
from rlhf.api import bundled_data, chat, device_of, dpo, evaluate, grpo, ppo, read_data, reward, score, sft, train
from rlhf.config import (
    ChatConfig,
    DataConfig,
    DPOConfig,
    EvalConfig,
    GRPOConfig,
    OfflineConfig,
    OnlineConfig,
    PPOConfig,
    PreviewConfig,
    RewardConfig,
    ScoreConfig,
    SFTConfig,
)

__all__ = [
    "ChatConfig",
    "DPOConfig",
    "DataConfig",
    "EvalConfig",
    "GRPOConfig",
    "OfflineConfig",
    "OnlineConfig",
    "PPOConfig",
    "PreviewConfig",
    "ReportConfig",
    "RewardConfig",
    "SFTConfig",
    "ScoreConfig",
    "StopTraining",
    "UserError",
    "bundled_data",
    "chat",
    "device_of",
    "dpo",
    "evaluate",
    "friendly_errors",
    "grpo",
    "parse_flags",
    "ppo",
    "read_data",
    "report",
    "reward",
    "say",
    "score",
    "sft",
    "train",
]
