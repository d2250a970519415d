"""An environment by id or by factory, with its spaces and its time limit."""

import json
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from classic.envs.public import public_arguments, without_values
from classic.envs.spaces import Actions, Observations
from classic.runtime.config import json_object
from classic.runtime.errors import UserError, first_line
from classic.runtime.kernels.private import limit_of
from classic.runtime.run.trust import make_importable

EnvFactory = Callable[..., gymnasium.Env[Any, Any]]
DEFAULT_TIME_LIMIT = 1000
_NEEDS_A_FACTORY = "Several copies of the environment are needed, so pass a function that makes a new one each time."


class Task:
    def __init__(self, env: str | EnvFactory, kwargs: str = "{}", time_limit: int | None = None) -> None:
        if not env:
            raise UserError("Give --env, such as CartPole-v1.")
        self.env, self.kwargs = env, json_object("env_kwargs", kwargs)
        if not isinstance(env, str) and (not callable(env) or self._make().unwrapped is self._make().unwrapped):
            raise UserError(_NEEDS_A_FACTORY)
        if isinstance(env, str):
            make_importable(env)

        time_limit = time_limit or self.kwargs.get("max_episode_steps")
        with self._make(max_episode_steps=time_limit) as example:
            self.name = env if isinstance(env, str) else type(example.unwrapped).__name__
            self.observations = Observations(example.observation_space)
            self.actions = Actions(example.action_space)
            public = public_arguments(self.kwargs, type(example.unwrapped), *([] if isinstance(env, str) else [env]))
            self.public_kwargs = kwargs if public == self.kwargs else json.dumps(public)
            own_limit = _time_limit_of(example)
            self._has_native_vector = isinstance(env, str) and bool(example.spec and example.spec.vector_entry_point)
        if time_limit and own_limit and own_limit < time_limit:
            raise UserError(f"The factory's environment stops at {own_limit} steps. Raise its time limit there.")
        self.limit_is_ours = not (time_limit or own_limit)
        self.time_limit: int = time_limit or own_limit or DEFAULT_TIME_LIMIT

    def make(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """A new copy. gymnasium's checker is left off, as the first copy has been through it."""
        env = self._make(max_episode_steps=self.time_limit, disable_env_checker=True, **kwargs)
        return env if isinstance(self.env, str) else gymnasium.wrappers.TimeLimit(env, self.time_limit)

    def make_native_vector(self, count: int) -> VectorEnv[Any, Any, Any] | None:
        """The environment's own vectorised form, where it has one that we can drive."""
        flat = isinstance(self.observations.space, gymnasium.spaces.Box)
        if not (self._has_native_vector and flat and count > 1):
            return None
        kwargs: dict[str, Any] = self.kwargs | {"max_episode_steps": self.time_limit}
        envs = gymnasium.make_vec(str(self.env), count, **kwargs)
        if envs.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
            return envs
        envs.close()
        return None

    def _make(self, **for_gymnasium: Any) -> gymnasium.Env[Any, Any]:
        if not isinstance(self.env, str):
            return self.env(**self.kwargs)
        try:
            return gymnasium.make(self.env, **self.kwargs | for_gymnasium)
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_extra(self.env, error) from error
        except (gymnasium.error.Error, ImportError) as error:
            raise UserError(
                f"Cannot make the environment {self.env!r}: {self._quoted(error)}\nGive an id such as CartPole-v1, "
                "or module:Name-v0 for one that your own module registers."
            ) from error
        except Exception as error:  # from the environment's own constructor
            cause = f"{type(error).__name__}: {self._quoted(error)}"
            raise UserError(f"Cannot make {self.env} with --env-kwargs for {list(self.kwargs)}: {cause}") from None

    def _quoted(self, error: Exception) -> str:
        return first_line(Exception(without_values(str(error), self.kwargs)))


def missing_extra(name: str, error: Exception) -> UserError:
    extra = next((each for each in ("box2d", "mujoco") if each in str(error).lower()), "render")
    return UserError(f'{name} needs the {extra} extra. In the checkout, run: pip install ".[{extra}]"')


def _time_limit_of(env: Any) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return limit_of(env)
        env = env.env
    return None
