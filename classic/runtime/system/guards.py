"""Keep numbers that are not finite away from the weights and out of checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from classic.runtime.errors import Diverged
from classic.runtime.logging.terminal import say

MOST_SKIPS_IN_A_ROW = 3


@dataclass
class GradientGuard:
    advice: str
    skips_in_a_row: int = 0

    def allows(self, norm: float) -> bool:
        """Whether to take a step on a gradient with this norm. Several refusals in a row stop the run."""
        if math.isfinite(norm):
            self.skips_in_a_row = 0
            return True
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise Diverged(f"{MOST_SKIPS_IN_A_ROW} gradients in a row were not finite. {self.advice}")
        say("The gradient is not finite, so this update is skipped.")
        return False


def is_finite(state: Any) -> bool:
    """Whether every tensor in nested dicts is."""
    if isinstance(state, Tensor):
        return bool(state.sum().isfinite())
    return not isinstance(state, Mapping) or all(map(is_finite, state.values()))
