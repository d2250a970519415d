"""The one table of settings that depend on the task. Everything else uses an algorithm's defaults."""

from typing import Any

from classic.config import CONFIGS, Config
from classic.runtime.errors import UserError

# The environment, in any version; the algorithms; their settings.
PRESETS: list[tuple[str, str, dict[str, Any]]] = [
    ("Pendulum", "ppo ppo-penalty", {"steps": 200_000, "gamma": 0.98, "horizon": 128, "epochs": 10}),
    ("HalfCheetah", "sac", {"steps": 30_000, "warm_up": 5000, "eval_every": 10_000}),
    (
        "Pendulum",
        "ddpg td3 svg sac",
        {"steps": 8000, "hidden": (64, 64), "lr": 2e-3, "gamma": 0.98, "tau": 0.02, "warm_up": 500, "eval_every": 1000},
    ),
    (
        "Acrobot",
        "dqn ddqn",
        {
            "steps": 320_000,
            "num_envs": 16,
            "lr": 1e-3,
            "gamma": 0.98,
            "replay_size": 100_000,
            "sync_every": 256,
            "eval_every": 10_000,
        },
    ),
    (
        "LunarLander",
        "ppo ppo-penalty",
        {"steps": 800_000, "gamma": 0.997, "horizon": 256, "lr": 1e-3, "entropy_coef": 0.005, "eval_every": 50_000},
    ),
]


def config_class(algorithm: str) -> type[Config]:
    if algorithm not in CONFIGS:
        raise UserError(f"There is no algorithm {algorithm!r}. Choose from: {' '.join(CONFIGS)}.")
    return CONFIGS[algorithm]


def preset_for(algorithm: str, env: str) -> dict[str, Any]:
    name = env.partition("-v")[0]
    return next((preset for task, users, preset in PRESETS if task == name and algorithm in users.split()), {})


def configure(algorithm: str, env: str = "", **settings: Any) -> Config:
    """What `classic train` runs: the algorithm's defaults, then the task's preset, then `settings`."""
    return config_class(algorithm)(env=env, **preset_for(algorithm, env) | settings)
