"""Play the greedy policy. Nothing here changes it, its statistics or the training run's random state."""

import io
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np

from classic.envs.seeds import report_seed
from classic.envs.task import missing_extra
from classic.envs.vector import Envs
from classic.policy import Policy
from classic.runtime.errors import UserError
from classic.runtime.run.trainer import Outcome
from classic.runtime.statistics import mean_interval

_AT_ONCE = 25
_SIGNATURE = b"Recorded by tandem-rl"


def play(policy: Policy, envs: Envs, episodes: int, first_seed: int) -> list[float]:
    """The return of each of several episodes."""
    returns: list[float] = []
    policy.random = np.random.default_rng(first_seed)
    for seed in range(first_seed, first_seed + episodes, envs.count):
        totals = np.zeros(envs.count)
        for step in envs.episodes(policy.greedy, range(seed, seed + envs.count)):
            totals += step.rewards * step.real
        returns += totals.tolist()
    return returns[:episodes]


def assess(policy: Policy, episodes: int, seed: int) -> Outcome:
    """For a summary and for `classic eval`. One seed gives every policy the same starts."""
    with closing(Envs(policy.task, min(episodes, _AT_ONCE))) as envs:
        returns = play(policy, envs, episodes, report_seed(seed))
    metrics = {"return": float(np.mean(returns)), "return_std": float(np.std(returns)), "episodes": episodes}
    return Outcome(metrics | interval_of(returns), [{"return": each} for each in returns])


def interval_of(returns: list[float]) -> dict[str, float]:
    return dict(zip(("return_low", "return_high"), mean_interval(returns, range(len(returns))), strict=True))


def record_gif(policy: Policy, path: Path, seed: int) -> None:
    if path.exists() and not (path.is_file() and _SIGNATURE in path.read_bytes()):
        raise UserError(f"{path} exists, and is not one of these recordings. Move it, or choose another --gif.")
    try:
        from PIL import Image

        with policy.task.make(render_mode="rgb_array") as env:
            if env.render_mode != "rgb_array":
                raise UserError('To record a GIF, have the factory make the environment with render_mode="rgb_array".')
            observation, _ = env.reset(seed=report_seed(seed))
            frames, ended = [], False
            while not ended:
                if (frame := env.render()) is None:
                    raise UserError(f"{policy.task.name} draws no pictures, so there is no GIF to record.")
                frames.append(Image.fromarray(np.asarray(frame)).quantize(method=Image.Quantize.FASTOCTREE))
                observation, _, terminated, truncated, _ = env.step(policy(observation))
                ended = terminated or truncated
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise missing_extra("Recording a GIF", ImportError()) from error
    try:
        milliseconds = max(20, 1000 // env.metadata.get("render_fps", 30))  # viewers slow down anything faster
        options = {"duration": milliseconds, "loop": 0, "comment": _SIGNATURE}
        frames[0].save(picture := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:], **options)
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
