"""The settings of the algorithms that learn from a replay buffer."""

from dataclasses import dataclass

from classic.config.base import Config, EpsilonGreedyConfig
from classic.runtime.config import (
    Amount,
    BatchCount,
    Count,
    Fraction,
    PositiveAmount,
    PositiveCount,
)


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Config):
    replay_size: Count = 1_000_000
    """Transitions kept. 0 learns online, from the newest alone."""
    warm_up: Count = 1000
    """Steps of random actions before learning starts."""
    batch_size: BatchCount = 128
    """Transitions per gradient step."""
    train_every: PositiveCount = 1
    """Environment steps between rounds of training."""
    gradient_steps: PositiveCount = 1
    """Gradient steps per round of training."""


@dataclass(frozen=True, kw_only=True)
class DQNConfig(ReplayConfig, EpsilonGreedyConfig):
    """DQN: Q-learning with replay and a target network."""

    algorithm = "dqn"
    num_envs: BatchCount = 8
    steps: PositiveCount = 60_000
    lr: Amount = 2e-3
    hidden: tuple[PositiveCount, ...] = (128, 128)
    normalise_observations: bool = True
    replay_size: Count = 30_000
    train_every: PositiveCount = 8
    max_grad_norm: PositiveAmount | None = 10.0
    final_epsilon: Fraction = 0.05
    exploration_fraction: Fraction = 0.15
    eval_every: Count = 2500
    sync_every: PositiveCount = 128
    """Steps between copies to the target network."""


@dataclass(frozen=True, kw_only=True)
class DDQNConfig(DQNConfig):
    """Double DQN: the online network picks the next action, and the target network values it."""

    algorithm = "ddqn"


@dataclass(frozen=True, kw_only=True)
class ContinuousControlConfig(ReplayConfig):
    steps: PositiveCount = 50_000
    anneal_lr: bool = False
    hidden: tuple[PositiveCount, ...] = (256, 256)
    tau: Fraction = 0.005
    """How far the target networks move towards the trained ones at each update."""


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(ContinuousControlConfig):
    """DDPG: a deterministic actor that climbs its critic."""

    algorithm = "ddpg"
    noise: Amount = 0.2
    """The standard deviation of exploration noise, in half-widths of the action bounds."""


@dataclass(frozen=True, kw_only=True)
class TD3Config(DDPGConfig):
    """TD3: DDPG with twin critics, a smoothed target and a delayed actor."""

    algorithm = "td3"
    target_noise: Amount = 0.2
    """The standard deviation of the noise on the target action."""
    target_noise_clip: Amount = 0.5
    """That noise is clipped here."""
    actor_delay: PositiveCount = 2
    """Critic updates for each update of the actor and the targets."""


@dataclass(frozen=True, kw_only=True)
class SVGConfig(ContinuousControlConfig):
    """SVG(0): a stochastic actor that climbs its critic, by reparameterisation."""

    algorithm = "svg"
    entropy_coef: Amount = 0.05
    """The weight of the actor's entropy bonus."""


@dataclass(frozen=True, kw_only=True)
class SACConfig(ContinuousControlConfig):
    """SAC: maximum-entropy actor-critic, with the temperature tuned."""

    algorithm = "sac"
    initial_alpha: PositiveAmount = 0.2
    """The temperature's first value."""
    target_entropy: float | None = None
    """The entropy that the temperature is tuned for. Default: minus the number of action dimensions."""
