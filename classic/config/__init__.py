"""The settings of every `classic` algorithm. Nothing here imports torch, so --help and errors are quick."""

from classic.config.base import Config, EpsilonGreedyConfig, EvalConfig, ValidateConfig, seed_list
from classic.config.on_policy import (
    A2CConfig,
    ActorCriticConfig,
    GRPOConfig,
    OneStepConfig,
    PPOConfig,
    PPOPenaltyConfig,
    QLearningConfig,
    ReinforceConfig,
    RolloutConfig,
    SarsaConfig,
    SurrogateConfig,
    TDConfig,
    TRPOConfig,
)
from classic.config.replay import (
    ContinuousControlConfig,
    DDPGConfig,
    DDQNConfig,
    DQNConfig,
    ReplayConfig,
    SACConfig,
    SVGConfig,
    TD3Config,
)

__all__ = [
    "CONFIGS",
    "A2CConfig",
    "ActorCriticConfig",
    "Config",
    "ContinuousControlConfig",
    "DDPGConfig",
    "DDQNConfig",
    "DQNConfig",
    "EpsilonGreedyConfig",
    "EvalConfig",
    "GRPOConfig",
    "OneStepConfig",
    "PPOConfig",
    "PPOPenaltyConfig",
    "QLearningConfig",
    "ReinforceConfig",
    "ReplayConfig",
    "RolloutConfig",
    "SACConfig",
    "SVGConfig",
    "SarsaConfig",
    "SurrogateConfig",
    "TD3Config",
    "TDConfig",
    "TRPOConfig",
    "ValidateConfig",
    "seed_list",
]

CONFIGS: dict[str, type[Config]] = {
    config.algorithm: config
    for config in (
        *(TDConfig, SarsaConfig, QLearningConfig, DQNConfig, DDQNConfig, ReinforceConfig, ActorCriticConfig),
        *(A2CConfig, TRPOConfig, PPOConfig, PPOPenaltyConfig, GRPOConfig),
        *(DDPGConfig, TD3Config, SVGConfig, SACConfig),
    )
}
