"""`classic validate`: does each algorithm still learn, with its default settings?"""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from classic import api
from classic.config import ValidateConfig, seed_list
from classic.parallel import in_parallel
from classic.planning import exact_action_values
from classic.presets import config_class, configure
from classic.runtime.errors import Diverged, UserError


@dataclass(frozen=True)
class Check:
    algorithm: str
    env: str
    target: float
    """The mean return to reach. For the value learners, the largest error allowed."""
    long: bool = False

    @property
    def is_of_values(self) -> bool:
        return self.algorithm in ("td", "sarsa", "q-learning")

    def met_by(self, result: float) -> bool:
        return result <= self.target if self.is_of_values else result >= self.target


CHECKS = [
    *(Check(name, "FrozenLake-v1", 0.05) for name in ("td", "sarsa", "q-learning")),
    *(
        Check(name, "CartPole-v1", 475)
        for name in ("dqn", "ddqn", "reinforce", "a2c", "trpo", "ppo", "ppo-penalty", "grpo")
    ),
    Check("actor-critic", "CartPole-v1", 195),
    *(Check(name, "Pendulum-v1", -200) for name in ("ppo", "ddpg", "td3", "svg", "sac")),
    *(Check(name, "Acrobot-v1", -100, long=True) for name in ("ppo", "dqn")),
    Check("ppo", "LunarLander-v3", 200, long=True),
    Check("sac", "HalfCheetah-v5", 500, long=True),  # standing still scores about 0
]


def enough_pass(passes: Sequence[bool]) -> bool:
    """Four seeds in five."""
    return 5 * sum(passes) >= 4 * len(passes)


@dataclass(frozen=True)
class Verdict:
    check: Check
    results: list[float]
    seconds: float
    """The mean time of a run."""

    @property
    def passed(self) -> bool:
        return enough_pass([self.check.met_by(result) for result in self.results])

    def __str__(self) -> str:
        check = self.check
        goal = f"value error ≤ {check.target}" if check.is_of_values else f"return ≥ {check.target}"
        results = " ".join(f"{each:.3f}" if check.is_of_values else f"{each:.0f}" for each in self.results)
        outcome = "pass" if self.passed else "FAIL"
        return f"{outcome}  {check.algorithm:<12} {check.env:<15} {goal:<19} {results}  ({self.seconds:.0f} s per run)"


def validate(config: ValidateConfig) -> Iterator[Verdict]:
    """A verdict for each check, as soon as its seeds are done."""
    for name in config.algorithms:
        config_class(name)
    checks = [
        check
        for check in CHECKS
        if check.algorithm in (config.algorithms or [check.algorithm])
        and (check.env == config.env if config.env else not check.long)
    ]
    seeds = seed_list(config.seeds, config.seed)
    if not checks or not seeds:
        pairs = ", ".join(f"{check.algorithm} on {check.env}" for check in CHECKS)
        raise UserError(f"That leaves nothing to check. It takes a seed, and one of: {pairs}.")
    outcomes = in_parallel([partial(measure, check, seed) for check in checks for seed in seeds])
    for check in checks:
        results, seconds = zip(*islice(outcomes, len(seeds)), strict=True)
        yield Verdict(check, list(results), float(np.mean(seconds)))


def measure(check: Check, seed: int) -> tuple[float, float]:
    """One run's result, and its seconds."""
    with tempfile.TemporaryDirectory() as out:
        config = configure(check.algorithm, check.env, seed=seed, out=out)
        try:
            summary = api.train(config).summary
        except Diverged:
            return math.nan, 0.0  # which meets no target
        return (value_error(out, config) if check.is_of_values else summary["after"]["return"]), summary["seconds"]


def value_error(run: str, config: Any) -> float:
    """The largest gap between a learned state value and the exact one, over all states."""
    learned = api.load(run, name="values" if config.algorithm == "td" else "policy")
    epsilon = {"td": 1.0, "q-learning": 0.0}.get(config.algorithm, getattr(config, "final_epsilon", 0.0))
    with learned.task.make() as env:
        exact = exact_action_values(env, config.gamma, epsilon)
    ours = learned.outputs(np.eye(len(exact), dtype=np.float32))
    ours, exact = ((1 - epsilon) * each.max(1) + epsilon * each.mean(1) for each in (ours, exact))
    return float(np.abs(ours - exact)[exact != 0].max())  # holes and the goal are never acted from
