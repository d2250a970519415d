"""Text environments: anything with gymnasium's `reset` and `step`, whose observations and actions are strings."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from classic.runtime.errors import UserError, first_line
from classic.runtime.run.trust import make_importable
from rlhf.data.cells import brief
from rlhf.rewards.user_code import load_callable
from rlhf.rollout.episodes.games import BUNDLED

EnvironmentSource = Any
"""A name as --env takes it, a class or function that makes an environment, or an environment to make copies of."""


class Transition(NamedTuple):
    observation: str
    reward: float
    terminated: bool
    truncated: bool
    is_success: bool | None


def factory_of(source: EnvironmentSource) -> Callable[[], Any]:
    if isinstance(source, str):
        source = _named(source)
    if not inspect.isclass(source) and hasattr(source, "step"):
        return partial(copy.deepcopy, source)
    if not callable(source):
        raise UserError(f"--env should have `reset` and `step`, or make something that has, but is {brief(source)}.")
    return source


def _named(name: str) -> Callable[..., Any]:
    if name in BUNDLED:
        return BUNDLED[name]
    if ".py:" in name or name.endswith(".py"):
        return load_callable(name, "--env")
    return partial(_make_gem, name.removeprefix("gem:")) if name.startswith("gem:") else partial(_make_gymnasium, name)


def _make_gem(name: str) -> Any:
    try:
        import gem
    except ImportError as error:
        raise UserError(
            f"GEM does not load: {first_line(error)}. Run: pip install --ignore-requires-python gem-llm"
        ) from None
    return gem.make(name)


def _make_gymnasium(name: str) -> Any:
    import gymnasium

    make_importable(name)
    try:
        return gymnasium.make(name, disable_env_checker=True)  # It would hold text to the spaces.
    except gymnasium.error.UnregisteredEnv:
        raise UserError(
            f"--env {name} should be file.py:Class, a gymnasium id, gem:ID, or one of: {', '.join(BUNDLED)}."
        ) from None


def reset_arguments(environment: Any, seed: int, row: Mapping[str, Any]) -> dict[str, Any]:
    """GEM's `reset` takes no options, so they are given only where there is a row or they are required."""
    options = inspect.signature(environment.reset).parameters.get("options")
    if row or (options and options.default is options.empty):
        return {"seed": seed, "options": copy.deepcopy(dict(row)) or None}
    return {"seed": seed}


def read_start(returned: Any) -> str:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"`reset` should return (text, info), but returned {brief(returned)}")
    return _observation(*returned)


def read_transition(returned: Any) -> Transition:
    if not isinstance(returned, tuple | list) or len(returned) != 5:
        raise TypeError(
            f"`step` should return (text, reward, terminated, truncated, info), but returned {brief(returned)}"
        )
    text, reward, terminated, truncated, info = returned
    if terminated or truncated:
        text = "" if text is None else text
    observation, success = _observation(text, info, is_last=bool(terminated)), (info or {}).get("is_success")
    return Transition(
        observation, read_reward(reward), bool(terminated), bool(truncated), None if success is None else bool(success)
    )


def read_reward(reward: Any) -> float:
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise TypeError(f"a reward should be a finite number, but is {brief(reward)}")
    return float(reward)


def _observation(text: Any, info: Any, *, is_last: bool = False) -> str:
    """GEM keeps a part of each observation, such as the board, in `prefix` and `suffix`."""
    if not isinstance(text, str) or not isinstance(info or {}, Mapping):
        raise TypeError(f"an observation should be text and its info a dict, but they are {brief(text)}, {brief(info)}")
    parts = [text] if is_last or not info else [info.get("prefix"), text, info.get("suffix")]
    *earlier, last = [part for part in parts if part and isinstance(part, str)] or [""]
    return "".join(part.removesuffix("\n") + "\n" for part in earlier) + last
