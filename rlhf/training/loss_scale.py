"""Loss scaling (Micikevicius et al. 2018), which keeps small gradients from rounding to 0 in fp16."""

from dataclasses import dataclass

_STEPS_BETWEEN_DOUBLINGS = 200
_SMALLEST, _FIRST, _LARGEST = 2.0**-8, 2.0**14, 2.0**24


@dataclass
class LossScale:
    """Always a power of two, so that multiplying by it and dividing again changes no digit."""

    factor: float = _FIRST
    steps_since_change: int = 0

    def lower(self) -> bool:
        """After an overflow. Returns False if the scale is already too small to be the cause."""
        if self.factor <= _SMALLEST:
            self.factor = _FIRST  # Left this low, it would let later gradients round to 0.
            return False
        self.factor, self.steps_since_change = self.factor / 4, 0
        return True

    def count_step(self) -> None:
        self.steps_since_change += 1
        if self.steps_since_change == _STEPS_BETWEEN_DOUBLINGS:
            self.factor, self.steps_since_change = min(2 * self.factor, _LARGEST), 0
