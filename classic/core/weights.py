"""What each term counts for in a step's loss.

Weights are worked out once, over the whole step. The loss is then a plain weighted sum, so any split
into micro-batches or processes adds up to the same gradient.
"""

from typing import Literal

import torch
from torch import Tensor


def loss_weights(lengths: Tensor, average: Literal["token", "sequence", "constant"], max_length: int = 1) -> Tensor:
    """The weight of each term in each sequence. [B] → [B].

    token:     1 / Σ lengths          every token or transition counts the same (DAPO)
    sequence:  1 / (B × length)       every sequence counts the same (the GRPO paper, GSPO)
    constant:  1 / (B × max_length)   no division by anything sampled (Dr. GRPO, RLOO)
    """
    lengths = lengths.float()
    if average == "sequence":
        return 1 / (len(lengths) * lengths)
    total = lengths.sum() if average == "token" else len(lengths) * max_length
    return torch.ones_like(lengths) / total
