"""An environment by id or by factory, with its spaces and its time limit."""

import json
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from classic.envs.spaces import Actions, Observations
from classic.runtime.errors import UserError, first_line

EnvFactory = Callable[[], gymnasium.Env[Any, Any]]
DEFAULT_TIME_LIMIT = 1000


class Task:
    def __init__(self, env: str | EnvFactory, kwargs: str = "{}", time_limit: int | None = None) -> None:
        if not env:
            raise UserError("Give --env, such as CartPole-v1.")
        if not isinstance(env, str) and not callable(env):
            raise UserError("Several copies of the environment are needed, so pass a function that makes one.")
        self.env = env
        try:
            self.kwargs = dict(json.loads(kwargs))
        except (TypeError, ValueError):
            raise UserError("""--env-kwargs should be a JSON object, such as '{"is_slippery": false}'.""") from None
        with self._make(max_episode_steps=time_limit) as example:
            self.name = env if isinstance(env, str) else type(example.unwrapped).__name__
            self.observations = Observations(example.observation_space)
            self.actions = Actions(example.action_space)
            own_limit = _time_limit_of(example)
            self._has_native_vector = isinstance(env, str) and bool(example.spec and example.spec.vector_entry_point)
        self.limit_is_ours = not (time_limit or own_limit)
        self.time_limit = time_limit or own_limit or DEFAULT_TIME_LIMIT

    def make(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """A new copy. gymnasium's checker is left off, as the first copy has been through it."""
        env = self._make(max_episode_steps=self.time_limit, disable_env_checker=True, **kwargs)
        return env if isinstance(self.env, str) else gymnasium.wrappers.TimeLimit(env, self.time_limit)

    def make_native_vector(self, count: int) -> VectorEnv[Any, Any, Any] | None:
        """The environment's own vectorised form, where it has one that we can drive."""
        flat = isinstance(self.observations.space, gymnasium.spaces.Box)
        if not (self._has_native_vector and flat and count > 1):
            return None
        envs = gymnasium.make_vec(self.env, count, max_episode_steps=self.time_limit, **self.kwargs)  # type: ignore[arg-type]
        if envs.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
            return envs
        envs.close()
        return None

    def _make(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        if not isinstance(self.env, str):
            return self.env()
        try:
            return gymnasium.make(self.env, **self.kwargs | kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_extra(self.env, error) from error
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise UserError(
                f"Cannot make the environment {self.env!r}: {first_line(error)}\nGive an id such as CartPole-v1, "
                "or module:Name-v0 for one that your own importable module registers."
            ) from error


def missing_extra(name: str, error: Exception) -> UserError:
    extra = next((each for each in ("box2d", "mujoco") if each in str(error).lower()), "render")
    return UserError(f'{name} needs the {extra} extra. In the checkout, run: pip install ".[{extra}]"')


def _time_limit_of(env: Any) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps  # the spec has it only for a registered environment
        env = env.env
    return None
