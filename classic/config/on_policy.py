"""The settings of the algorithms that learn from their latest transitions."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from classic.config.base import Config, EpsilonGreedyConfig
from classic.runtime.config import (
    Amount,
    BatchCount,
    Count,
    Fraction,
    GroupSize,
    PositiveAmount,
    PositiveCount,
)
from classic.runtime.errors import UserError


@dataclass(frozen=True, kw_only=True)
class OneStepConfig(Config):
    linear_lr: ClassVar[float] = 0.2

    approximator: Literal["auto", "table", "linear", "network"] = "auto"
    """auto is a table where observations are discrete, and otherwise a network."""
    lr: Amount | None = None  # type: ignore[assignment]
    """The step size. Default: 0.2 (td: 0.05) for a table or linear features, and 0.001 for a network."""
    steps: PositiveCount = 300_000
    num_envs: BatchCount = 4
    eval_every: Count = 0  # the values are the result, and the last ones are the most exact


@dataclass(frozen=True, kw_only=True)
class TDConfig(OneStepConfig):
    """TD(0): learn the state values of a given policy."""

    algorithm = "td"
    linear_lr = 0.05  # the policy stands still, so there is more noise to average out than change to follow
    steps: PositiveCount = 1_000_000
    num_envs: BatchCount = 16
    policy: str | None = None
    """The run whose greedy policy is evaluated. Default: uniformly random actions."""


@dataclass(frozen=True, kw_only=True)
class SarsaConfig(OneStepConfig, EpsilonGreedyConfig):
    """SARSA: learn the action values of the ε-greedy policy being followed."""

    algorithm = "sarsa"


@dataclass(frozen=True, kw_only=True)
class QLearningConfig(OneStepConfig, EpsilonGreedyConfig):
    """Q-learning: learn the action values of the greedy policy, while exploring."""

    algorithm = "q-learning"
    double: bool = False
    """Keep two estimates, one to pick the next action and one to value it."""


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(Config):
    """REINFORCE: the score-function gradient, from whole episodes."""

    algorithm = "reinforce"
    steps: PositiveCount = 200_000
    num_envs: BatchCount = 8
    lr: Amount = 5e-3
    eval_every: Count = 10_000
    return_to_go: bool = True
    """Credit an action with the rewards after it, and not with the whole episode's."""
    baseline: Literal["none", "constant", "mean", "learned"] = "mean"
    """What is subtracted from the return."""
    baseline_value: float = 0.0
    """The constant baseline."""
    discount_weight: bool = False
    """Weight step t by γᵗ, as the gradient of the discounted return has it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_envs == 1 and self.baseline == "mean" and not self.return_to_go:
            raise UserError("One episode's return is its own mean, which leaves nothing to learn. Raise --num-envs.")


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(Config):
    """Online actor-critic: an update after every transition."""

    algorithm = "actor-critic"
    steps: PositiveCount = 30_000
    lr: Amount = 2e-4
    eval_every: Count = 1000
    critic: Literal["v", "q"] = "v"
    """v: the TD error is the advantage. q: action values, learned by SARSA."""
    critic_lr: Amount = 2e-3
    """The critic's learning rate."""


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(Config):
    num_envs: BatchCount = 16
    horizon: BatchCount = 64
    """Steps of each environment between updates."""
    gae_lambda: Fraction = 0.95
    """GAE's λ. 1 gives the n-step advantage, with n the steps left in the horizon."""
    normalise_rewards: bool = True
    normalise_observations: bool = True


@dataclass(frozen=True, kw_only=True)
class A2CConfig(RolloutConfig):
    """Advantage actor-critic: one gradient step for each short rollout."""

    algorithm = "a2c"
    steps: PositiveCount = 200_000
    horizon: BatchCount = 16
    lr: Amount = 2e-3
    max_grad_norm: PositiveAmount | None = 0.5
    eval_every: Count = 10_000
    entropy_coef: Amount = 0.001
    """The weight of the entropy bonus."""
    value_coef: Amount = 1.0
    """The weight of ½ (V − target)²."""


@dataclass(frozen=True, kw_only=True)
class TRPOConfig(RolloutConfig):
    """TRPO: the largest improvement within a limit on the mean KL."""

    algorithm = "trpo"
    max_kl: PositiveAmount = 0.02
    """The size of the trust region, as a mean KL."""
    cg_iterations: PositiveCount = 10
    """Steps of conjugate gradient."""
    cg_damping: Amount = 0.1
    """Added to the Fisher matrix's diagonal."""
    backtracks: PositiveCount = 10
    """Step lengths that the line search tries."""
    critic_updates: PositiveCount = 10
    """Gradient steps of the critic for each rollout. --lr is the critic's."""
    lr: Amount = 3e-3


@dataclass(frozen=True, kw_only=True)
class SurrogateConfig(RolloutConfig):
    lr: Amount = 2e-3
    max_grad_norm: PositiveAmount | None = 0.5
    epochs: PositiveCount = 8
    """Passes over each rollout."""
    batch_size: BatchCount = 256
    """Transitions per gradient step."""
    entropy_coef: Amount = 0.0
    """The weight of the entropy bonus."""
    value_coef: Amount = 1.0
    """The weight of ½ (V − target)²."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig(SurrogateConfig):
    """PPO: several epochs of the clipped surrogate on each rollout."""

    algorithm = "ppo"
    clip: Amount = 0.2
    """The ratio is clipped this far from 1."""


@dataclass(frozen=True, kw_only=True)
class PPOPenaltyConfig(SurrogateConfig):
    """PPO with an adaptive penalty on KL(old‖new) in place of the clip."""

    algorithm = "ppo-penalty"
    kl_coef: Amount = 1.0
    """The penalty's first weight."""
    kl_target: PositiveAmount | None = 0.01
    """The KL that the weight is steered towards. None keeps the weight fixed."""


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(Config):
    """GRPO: no critic; episodes from one start are compared with each other."""

    algorithm = "grpo"
    steps: PositiveCount = 200_000
    num_envs: BatchCount = 2
    """Groups per update. Each has --group-size environments."""
    lr: Amount = 2e-3
    max_grad_norm: PositiveAmount | None = 0.5
    eval_every: Count = 10_000
    group_size: GroupSize = 8
    """Episodes from each start."""
    epochs: PositiveCount = 6
    """Gradient steps on each batch of groups."""
    clip: Amount = 0.2
    """The ratio is clipped this far from 1."""
    kl_coef: Amount = 0.001
    """The weight of the KL penalty to the starting policy."""
    return_to_go: bool = False
    """Compare discounted returns from each step on, and not whole episodes' totals."""
    divide_by_std: bool = True
    """Divide advantages by their group's standard deviation."""
    loss_average: Literal["token", "sequence", "constant"] = "token"
    """Average over transitions, over episodes, or divide by a constant."""
