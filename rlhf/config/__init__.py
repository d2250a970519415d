"""The settings of every `rlhf` command. Nothing here imports torch, so --help and errors are quick."""

from rlhf.config.commands import (
    KIND_OF_DATA,
    ChatConfig,
    DataConfig,
    EvalConfig,
    ModelConfig,
    PreviewConfig,
    SamplingConfig,
    ScoreConfig,
    ToolConfig,
)
from rlhf.config.trainers import (
    DPOConfig,
    GRPOConfig,
    OfflineConfig,
    OnlineConfig,
    PPOConfig,
    RewardConfig,
    SFTConfig,
    TrainConfig,
)

__all__ = [
    "KIND_OF_DATA",
    "ChatConfig",
    "DPOConfig",
    "DataConfig",
    "EvalConfig",
    "GRPOConfig",
    "ModelConfig",
    "OfflineConfig",
    "OnlineConfig",
    "PPOConfig",
    "PreviewConfig",
    "RewardConfig",
    "SFTConfig",
    "SamplingConfig",
    "ScoreConfig",
    "ToolConfig",
    "TrainConfig",
]
