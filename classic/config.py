"""The settings of every `classic` algorithm. Nothing here imports torch, so --help and errors are quick."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from annotated_types import MinLen

from classic.runtime.config import (
    Amount,
    BatchCount,
    Count,
    Fraction,
    GroupSize,
    PositiveAmount,
    PositiveCount,
    RunConfig,
    Seed,
    Settings,
)
from classic.runtime.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """The settings of every algorithm."""

    algorithm: ClassVar[str]
    topics: ClassVar = {
        "environment": "env env_kwargs max_episode_steps num_envs normalise_observations normalise_rewards",
        "optimisation": "steps gamma lr anneal_lr max_grad_norm hidden",
        "evaluation": "eval_every eval_episodes seeds",
        "run folder": "out resume seed save_every log_with",
        "hardware": "device threads",
    }

    env: str = ""
    """Anything that gymnasium.make takes, module:Name-v0 too."""
    env_kwargs: str = "{}"
    """Its keyword arguments, as JSON."""
    max_episode_steps: PositiveCount | None = None
    """Default: the environment's own time limit, or 1,000 where it has none."""
    steps: PositiveCount = 100_000
    """Transitions to collect, over all environments."""
    seeds: tuple[Seed, ...] = ()
    """Several runs in parallel: how many, counting from --seed, or two or more seeds."""
    num_envs: BatchCount = 1
    """Copies of the environment, stepped together."""
    gamma: Fraction = 0.99
    """The discount factor."""
    lr: Amount = 1e-3
    """The learning rate."""
    anneal_lr: bool = True
    """Decay the learning rate linearly, to 0 at the last step."""
    max_grad_norm: PositiveAmount | None = None
    """A gradient with a larger norm is scaled down to this."""
    hidden: tuple[PositiveCount, ...] = (64, 64)
    """The widths of the hidden layers."""
    normalise_observations: bool = False
    """Shift and scale by running statistics, which are saved with the policy."""
    normalise_rewards: bool = False
    """Divide by the running standard deviation of the discounted return."""
    eval_every: Count = 5000
    """Steps between evaluations. The best policy that they find is the one saved; 0 saves the last."""
    eval_episodes: Count = 50
    """Fresh episodes for the metrics before and after."""
    device: str = "cpu"
    """Any torch device. Networks this small seldom gain from a GPU."""
    threads: Count = 0
    """CPU threads. 0 is one for small networks and batches, and otherwise torch's default."""


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedyConfig(Config):
    final_epsilon: Fraction = 0.2
    """The chance of a random action falls from 1 to this."""
    exploration_fraction: Fraction = 0.3
    """The share of the run that the fall takes."""

    def epsilon(self, progress: float) -> float:
        if progress >= self.exploration_fraction:
            return self.final_epsilon
        return 1 + (self.final_epsilon - 1) * progress / self.exploration_fraction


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


CONFIGS: dict[str, type[Config]] = {
    config.algorithm: config
    for config in (
        *(TDConfig, SarsaConfig, QLearningConfig, DQNConfig, DDQNConfig, ReinforceConfig, ActorCriticConfig),
        *(A2CConfig, TRPOConfig, PPOConfig, PPOPenaltyConfig, GRPOConfig),
        *(DDPGConfig, TD3Config, SVGConfig, SACConfig),
    )
}


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Settings):
    """Play a run's greedy policy, and print its mean return as JSON."""

    run: str = ""
    """The run folder."""
    episodes: PositiveCount = 50
    """Episodes to play."""
    seed: Seed = 0
    """The seed for the episodes' starts, which are never those that chose the policy during training."""
    env: str | None = None
    """The environment to play. Default: the one that it was trained on."""
    env_kwargs: str | None = None
    """The environment's arguments. Default: those of the run, unless it left them out as possible secrets."""
    gif: str | None = None
    """Record one episode to this file."""


@dataclass(frozen=True, kw_only=True)
class ValidateConfig(Settings):
    """Train with the default settings over several seeds, and print pass or fail."""

    algorithms: tuple[str, ...] = ()
    """The algorithms to check. Default: all of them."""
    seeds: Annotated[tuple[Seed, ...], MinLen(1)] = (5,)
    """How many, counting from --seed, or two or more seeds. Four in five must pass."""
    seed: Seed = 0
    """The first seed."""
    env: str | None = None
    """Only the checks on this environment, the longer ones too: Acrobot-v1, LunarLander-v3, HalfCheetah-v5."""


def seed_list(seeds: tuple[int, ...], first: int) -> list[int]:
    return list(range(first, first + seeds[0]) if len(seeds) == 1 else dict.fromkeys(seeds))
