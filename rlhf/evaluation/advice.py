"""What the held-out rows can show, and what to do about a verdict that is not "better"."""

import math
from collections.abc import Sequence

import numpy as np

from classic.runtime.verdict import BETTER, FEWEST_UNITS, WORSE, Comparison, smallest_visible_change

MORE_HELD_OUT = "raise --eval-share or --eval-limit, or give --eval-data"


def sensitivity(figure: str, scores: Sequence[float | None], prompts: int) -> str:
    if prompts < FEWEST_UNITS:
        return (
            f"The verdict will rest on {prompts} held-out prompts, and it takes {FEWEST_UNITS} to show any change. "
            f"For more, {MORE_HELD_OUT}."
        )
    present = np.array([each for each in scores if each is not None])
    if figure == "accuracy" or (len(present) and np.isin(present, (0, 1)).all() and np.ptp(present)):
        size = f"a change in {figure} of about {min(100 * smallest_visible_change(0.5, prompts), 100):.0f} points"
    elif len(present) and np.ptp(present):
        size = f"a change in {figure} of about {smallest_visible_change(float(present.std()), prompts):.2g}"
    else:
        share = min(0.5 + smallest_visible_change(0.5, prompts), 1)
        size = f"a better {figure}, if that holds for about {share:.0%} of them"
    return f"{prompts:,} held-out prompts can show {size} or more. To see smaller changes, {MORE_HELD_OUT}."


def next_step(comparisons: Sequence[Comparison], more_prompts: str = MORE_HELD_OUT, *, trains: bool = True) -> str:
    """`more_prompts` says how to get them."""
    if not comparisons:
        return f"To have some, {more_prompts}."
    first = comparisons[0]
    if first.outcome == BETTER:
        return ""
    if first.count < FEWEST_UNITS:
        return f"It takes {FEWEST_UNITS} prompts to show any change: {more_prompts}."
    if first.figure == "scored_rate":
        return "Replies that get no score may be too long for the reward model: lower --max-new-tokens."
    if first.outcome == WORSE:
        return (
            "Read the held-out rows in the report, and try a lower --lr." if trains else "--replies keeps them to read."
        )
    gain = -first.change if first.figure == "loss" else first.change
    reach = (first.change_high - first.change_low) / 2
    if gain > reach / 4:
        needed = 10 * math.ceil(first.count * 2 * (reach / gain) ** 2 / 10)  # For four chances in five.
        confirm = f"A gain of this size takes about {needed:,} prompts to confirm: {more_prompts}."
        return confirm + " Or train for longer." * trains
    return "Train for longer, or try another --lr." if trains else f"To see a smaller difference, {more_prompts}."
