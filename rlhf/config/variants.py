"""The variants of GRPO, as settings of one objective."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Objective:
    """The choices that tell GRPO's variants apart."""

    kl_coef: float = 0.0
    clip_low: float = 0.2
    clip_high: float = 0.2
    loss_average: Literal["token", "sequence", "constant"] = "token"
    divide_by_std: bool = True
    leave_one_out: bool = False
    sequence_ratio: bool = False
    dynamic_sampling: bool = False
    ignore_unfinished: bool = False


VARIANTS = {
    "grpo": Objective(kl_coef=0.04),
    "dr-grpo": Objective(loss_average="constant", divide_by_std=False),
    "dapo": Objective(clip_high=0.28, dynamic_sampling=True, ignore_unfinished=True),
    "gspo": Objective(clip_low=3e-4, clip_high=4e-4, loss_average="sequence", sequence_ratio=True),
    "rloo": Objective(kl_coef=0.04, loss_average="constant", divide_by_std=False, leave_one_out=True),
}
