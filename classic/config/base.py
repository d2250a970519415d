"""The settings that all algorithms share, and those of `eval` and `validate`."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from annotated_types import MinLen

from classic.runtime.config import (
    Amount,
    BatchCount,
    Count,
    Fraction,
    PositiveAmount,
    PositiveCount,
    RunConfig,
    Seed,
    Settings,
)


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
