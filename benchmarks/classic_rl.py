"""`classic` against Stable-Baselines3: steps a second at the RL Zoo's settings, and time until a task is passed."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import classic
from benchmarks.harness import Options, Row

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
PASS_MARKS = {CARTPOLE: 475, PENDULUM: -200}
SEEDS = range(5)
# How often both sides are evaluated, in steps, and on how many episodes. Evaluation is not timed.
CHECK_EVERY, CHECK_EPISODES = {CARTPOLE: 2048, PENDULUM: 500}, 20


@dataclass(frozen=True)
class Zoo:
    """An entry of RL Baselines3 Zoo's tuned settings, in Stable-Baselines3's names."""

    env: str
    steps: int
    settings: dict[str, Any]
    envs: int = 1


def _falling(start: float) -> Callable[[float], float]:
    return lambda remaining: start * remaining


_DETERMINISTIC = {"gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000, "learning_rate": 1e-3}
ZOO = {
    "ppo": Zoo(
        CARTPOLE,
        100_000,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": _falling(1e-3),
            "clip_range": _falling(0.2),
        },
        envs=8,
    ),
    "a2c": Zoo(CARTPOLE, 500_000, {}, envs=8),
    "trpo": Zoo(
        CARTPOLE,
        100_000,
        {
            "n_steps": 512,
            "batch_size": 512,
            "cg_damping": 1e-3,
            "gae_lambda": 0.98,
            "learning_rate": 1e-3,
            "n_critic_updates": 20,
        },
        envs=2,
    ),
    "dqn": Zoo(
        CARTPOLE,
        50_000,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    "ddpg": Zoo(PENDULUM, 20_000, _DETERMINISTIC | {"policy_kwargs": {"net_arch": [400, 300]}}),
    "td3": Zoo(PENDULUM, 20_000, _DETERMINISTIC | {"policy_kwargs": {"net_arch": [400, 300]}}),
    "sac": Zoo(PENDULUM, 20_000, {"learning_rate": 1e-3}),
}
# The same work in our names, and the steps to time it over.
_RAW: dict[str, Any] = {
    "normalise_observations": False,
    "normalise_rewards": False,
    "gamma": 0.99,
    "anneal_lr": False,
}
_ROLLOUT = _RAW | {"num_envs": 8, "hidden": (64, 64), "entropy_coef": 0}
SAME_WORK: dict[str, tuple[int, dict[str, Any]]] = {
    "ppo": (
        50_000,
        _ROLLOUT
        | {
            "horizon": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "epochs": 20,
            "lr": 1e-3,
            "anneal_lr": True,
        },
    ),
    "a2c": (100_000, _ROLLOUT | {"horizon": 5, "gae_lambda": 1, "lr": 7e-4}),
    "dqn": (
        10_000,
        _RAW
        | {
            "num_envs": 1,
            "lr": 2.3e-3,
            "batch_size": 64,
            "replay_size": 100_000,
            "warm_up": 1000,
            "sync_every": 10,
            "train_every": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "final_epsilon": 0.04,
            "hidden": (256, 256),
        },
    ),
    "sac": (
        1500,
        _RAW
        | {
            "num_envs": 1,
            "train_every": 1,
            "gradient_steps": 1,
            "lr": 1e-3,
            "batch_size": 256,
            "warm_up": 100,
            "tau": 0.005,
            "initial_alpha": 1,
            "hidden": (256, 256),
        },
    ),
}


def peer_model(algorithm: str, seed: int, threads: int) -> Any:
    """Stable-Baselines3 at its fastest: no checks on distributions, no monitor, and denormals flushed."""
    import gymnasium
    import numpy as np
    import sb3_contrib
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    zoo = ZOO[algorithm]
    envs = DummyVecEnv([partial(gymnasium.make, zoo.env, disable_env_checker=True)] * zoo.envs)
    noise = {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))} if algorithm in ("ddpg", "td3") else {}
    kind = getattr(sb3_contrib if algorithm == "trpo" else sb3, algorithm.upper())
    return kind("MlpPolicy", envs, seed=seed, device="cpu", **zoo.settings, **noise)


def our_rate(algorithm: str, _: Options) -> float:
    """Through the public function. The first line of the log holds the warm-up, and is left out."""
    steps, settings = SAME_WORK[algorithm]
    with tempfile.TemporaryDirectory() as out:
        unobserved = {"out": out, "eval_every": 0, "eval_episodes": 0}
        run = classic.train(classic.configure(algorithm, ZOO[algorithm].env, steps=steps, **unobserved, **settings))
        first, *lines = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    return (lines[-1]["step"] - first["step"]) / sum(line["seconds"] for line in lines)


def peer_rate(algorithm: str, _: Options) -> float:
    from classic.trainer import STEPS_A_LOG_LINE

    model = peer_model(algorithm, 0, _best_threads(algorithm))
    warm = model.learn(getattr(model, "learning_starts", 0) + 50).num_timesteps
    started = time.perf_counter()
    model.learn(SAME_WORK[algorithm][0] - STEPS_A_LOG_LINE, reset_num_timesteps=False)
    return (model.num_timesteps - warm) / (time.perf_counter() - started)


def our_seconds_to_pass(algorithm: str, seed: int) -> float:
    """With our defaults. A run that never passes counts as endless."""
    from classic.envs.task import Task
    from classic.trainer import ClassicTrainer, tuned_for_small_networks

    env = ZOO[algorithm].env
    config = classic.configure(algorithm, env, seed=seed, eval_every=CHECK_EVERY[env])
    task = Task(env)
    with tuned_for_small_networks(config, task):
        trainer = ClassicTrainer(config, task)
        clock = _Clock(env, trainer.algorithm.policy.greedy)
        while trainer.step < config.steps:
            trainer.train_step()
            if clock.has_passed(trainer.step):
                return clock.seconds()
    return float("inf")


def peer_seconds_to_pass(algorithm: str, seed: int) -> float:
    """With the Zoo's settings. A run that never passes is let off with the time that it took."""
    from stable_baselines3.common.callbacks import BaseCallback

    zoo = ZOO[algorithm]
    model = peer_model(algorithm, seed, _best_threads(algorithm))
    scale = 2 if zoo.env == PENDULUM else 1  # our actions run from −1 to 1, and Pendulum's from −2 to 2

    def greedy(features: Any) -> Any:
        actions = model.predict(features, deterministic=True)[0]
        return actions / scale if scale > 1 else actions

    clock = _Clock(zoo.env, greedy)

    class StopOnPass(BaseCallback):
        passed = False

        def _on_rollout_start(self) -> None:  # just after an update, as on our side
            self.passed = clock.has_passed(model.num_timesteps)

        def _on_step(self) -> bool:
            return not self.passed

    model.learn(zoo.steps, StopOnPass())
    return clock.seconds()


@cache
def _best_threads(algorithm: str) -> int:
    """One thread or all of them, whichever trains faster over a short trial."""

    def seconds(threads: int) -> float:
        model = peer_model(algorithm, 0, threads)
        model.learning_starts = 0
        model.learn(10)  # a warm-up
        started = time.perf_counter()
        model.learn(100 if ZOO[algorithm].env == PENDULUM else 2048)
        return time.perf_counter() - started

    return min({1, os.cpu_count() or 1}, key=seconds)


class _Clock:
    """Times training, and stands still while the policy is evaluated."""

    def __init__(self, env: str, greedy: Callable[[Any], Any]) -> None:
        from classic.envs.task import Task
        from classic.envs.vector import Envs

        self.env, self.greedy, self.envs = env, greedy, Envs(Task(env), CHECK_EPISODES)
        self.checks, self.started = 0, time.perf_counter()

    def has_passed(self, step: int) -> bool:
        if step // CHECK_EVERY[self.env] == self.checks:
            return False
        self.checks, paused = step // CHECK_EVERY[self.env], time.perf_counter()
        episodes = self.envs.episodes(self.greedy, range(10**6, 10**6 + CHECK_EPISODES))
        total = sum(each.rewards[each.real].sum() for each in episodes)
        self.started += time.perf_counter() - paused
        return total / CHECK_EPISODES >= PASS_MARKS[self.env]

    def seconds(self) -> float:
        return time.perf_counter() - self.started


def passes_a_minute(seconds_to_pass: Callable[[str, int], float], _: Options) -> float:
    """From the geometric mean over algorithms of the median over seeds."""
    medians = []
    for algorithm in ZOO:
        times = [seconds_to_pass(algorithm, seed) for seed in SEEDS]
        print(
            f"{seconds_to_pass.__name__} {algorithm}: {' '.join(f'{each:.1f}' for each in times)}",
            file=sys.stderr,
        )
        medians.append(statistics.median(times))
    return 60 / statistics.geometric_mean(medians)


ROWS = {
    **{name: Row("steps/s", "SB3", partial(our_rate, name), partial(peer_rate, name), rounds=3) for name in SAME_WORK},
    "time-to-pass": Row(
        "passes a minute",
        "SB3",
        partial(passes_a_minute, our_seconds_to_pass),
        partial(passes_a_minute, peer_seconds_to_pass),
    ),
}
