"""Between an environment's own observations and actions, and the flat arrays that networks use."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from classic.runtime.errors import UserError

MAX_TABLE_STATES = 2**16
MAX_COMBINED_ACTIONS = 2**12


class Observations:
    """Flattens observations into float32 features. A Discrete part becomes one-hot."""

    def __init__(self, space: Space[Any], *, one_state_a_feature: bool = False) -> None:
        if not space.is_np_flattenable:
            raise UserError(
                f"Observations of {space} have no fixed size. Wrap the environment so that they are Box, "
                "Discrete, or a Dict or Tuple of those."
            )
        self.space = space
        self.counts = _discrete_counts(space)
        self.joint = one_state_a_feature
        if self.joint and not self.fits_a_table:
            raise UserError(
                f"A table needs discrete observations with at most {MAX_TABLE_STATES:,} states, and these "
                f"are {space}. Use --approximator linear or network."
            )
        self.size = math.prod(self.counts) if self.joint else spaces.flatdim(space)

    @property
    def fits_a_table(self) -> bool:
        return bool(self.counts) and math.prod(self.counts) <= MAX_TABLE_STATES

    def features(self, observation: Any) -> np.ndarray:
        if isinstance(self.space, spaces.Box):
            return np.ravel(observation)
        if isinstance(self.space, spaces.Discrete):
            state = observation - self.space.start
        elif self.joint:
            hot = np.flatnonzero(spaces.flatten(self.space, observation))  # type: ignore[arg-type]
            state = np.ravel_multi_index(tuple(hot - np.cumsum([0, *self.counts[:-1]])), self.counts)
        else:
            return spaces.flatten(self.space, observation)  # type: ignore[return-value]
        one_hot = np.zeros(self.size, np.float32)
        one_hot[state] = 1
        return one_hot


def _discrete_counts(space: Space[Any]) -> list[int]:
    """How many values each part takes, or nothing if some part is not discrete."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = [_discrete_counts(part) for part in (space.values() if isinstance(space, spaces.Dict) else space)]
        return [count for part in parts for count in part] if all(parts) else []
    return []


class Actions:
    """Algorithms choose an index from 0, or a vector in [−1, 1]. This turns that into the real action."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.continuous = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
        if self.continuous:
            self.size = spaces.flatdim(space)
            self._low, self._high = self.space.low.ravel(), self.space.high.ravel()
            has_low, has_high = np.isfinite(self._low), np.isfinite(self._high)
            self.bounded = bool((has_low & has_high).all())
            # Where a bound is missing, [−1, 1] maps to a range of the same width, next to any bound there is.
            low = np.where(has_low, self._low, np.where(has_high, self._high - 2, -1))
            high = np.where(has_high, self._high, low + 2)
            self._centre, self._half_width = high / 2 + low / 2, high / 2 - low / 2
            return
        self._counts = [2] * spaces.flatdim(space) if isinstance(space, spaces.MultiBinary) else _discrete_counts(space)
        self.size = math.prod(self._counts)
        combinable = isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and self.size <= MAX_COMBINED_ACTIONS
        if not (isinstance(space, spaces.Discrete) or combinable):
            raise UserError(
                f"Actions of {space} are not supported. Wrap the environment so that they are Discrete, a Box "
                f"of floats, or MultiDiscrete with at most {MAX_COMBINED_ACTIONS:,} combinations."
            )

    def for_env(self, choices: np.ndarray) -> np.ndarray:
        """[E] indices or [E, A] vectors → a batch in the environment's own space."""
        space = self.space
        if self.continuous:
            actions = np.minimum(np.maximum(self._centre + self._half_width * choices, self._low), self._high)
        elif isinstance(space, spaces.Discrete):
            return choices + space.start if space.start else choices
        else:
            actions = np.stack(np.unravel_index(choices, self._counts), -1) + np.ravel(getattr(space, "start", 0))
        return actions.astype(space.dtype, copy=False).reshape(len(choices), *space.shape)

    def uniform(self, count: int, random: np.random.Generator) -> np.ndarray:
        if self.continuous:
            return random.uniform(-1, 1, (count, self.size)).astype(np.float32)
        return random.integers(self.size, size=count)
