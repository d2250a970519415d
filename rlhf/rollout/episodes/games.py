"""The environments that --env knows by name."""

import random
import re
from typing import Any


class GuessTheNumber:
    """Find a digit in four guesses. Without using the hints, no strategy wins more than four games in ten."""

    def __init__(self, highest: int = 9, guesses: int = 4) -> None:
        self.highest, self.guesses = highest, guesses

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.secret, self.left = random.Random(seed).randint(0, self.highest), self.guesses
        return f"Guess my number from 0 to {self.highest}. Reply with only a number.", {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.left -= 1
        guess = int(found[0]) if (found := re.search("[0-9]{1,9}", text)) else None
        if guess == self.secret:
            return "Right!", 1.0, True, False, {"is_success": True}
        hint = "Reply with only a number." if guess is None else "Higher." if guess < self.secret else "Lower."
        return hint, 0.0, not self.left, False, {"is_success": False}


BUNDLED = {"guess-the-number": GuessTheNumber}
