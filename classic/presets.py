"""The one table of settings that depend on the task. Everything else uses an algorithm's defaults."""

from typing import Any

from classic.config import CONFIGS, Config
from classic.runtime.errors import UserError

PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "Pendulum-v1"): {"steps": 150_000, "gamma": 0.95},
    ("ppo", "Acrobot-v1"): {"steps": 150_000},
    ("ppo", "LunarLander-v3"): {
        "steps": 500_000,
        "gamma": 0.997,
        "horizon": 256,
        "lr": 1e-3,
        "entropy_coef": 0.005,
        "eval_every": 50_000,
    },
    ("dqn", "Acrobot-v1"): {"steps": 100_000, "eval_every": 5000},
    ("sac", "HalfCheetah-v5"): {
        "steps": 30_000,
        "gamma": 0.99,
        "lr": 1e-3,
        "tau": 0.005,
        "warm_up": 5000,
        "hidden": (256, 256),
        "eval_every": 10_000,
    },
}


def config_class(algorithm: str) -> type[Config]:
    if algorithm not in CONFIGS:
        raise UserError(f"There is no algorithm {algorithm!r}. Choose from: {' '.join(CONFIGS)}.")
    return CONFIGS[algorithm]


def configure(algorithm: str, env: str = "", **settings: Any) -> Config:
    """What `classic train` runs: the algorithm's defaults, then the task's preset, then `settings`."""
    return config_class(algorithm)(env=env, **PRESETS.get((algorithm, env), {}) | settings)
