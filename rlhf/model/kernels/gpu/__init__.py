"""Triton kernels. Each does in one pass over memory what its caller otherwise does in several of torch's operators.

They compute in fp32 and use no atomics, so their results repeat exactly.
"""

import os
from functools import cache
from importlib.util import find_spec

import torch

from classic.runtime.errors import first_line
from classic.runtime.logging.terminal import say

_HAS_TRITON = find_spec("triton") is not None
if _HAS_TRITON:
    from rlhf.model.kernels.gpu.decoding import attend_to_store
    from rlhf.model.kernels.gpu.layers import rms_norm, rotate, swiglu
    from rlhf.model.kernels.gpu.logits import draw, logprob_gradient_, logsumexp

__all__ = ["attend_to_store", "draw", "logprob_gradient_", "logsumexp", "rms_norm", "rotate", "runs_on", "swiglu"]


@cache
def runs_on(device: torch.device) -> bool:
    """Triton supports compute capability 8 and later, which leaves out the T4."""
    if device.type != "cuda" or not _HAS_TRITON or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if this is left to its default.
    try:
        swiglu(*torch.ones(2, 1, 16, device=device))
    except Exception as error:  # It needs a C compiler and Python's headers.
        say(f"Triton cannot build its kernels here, so this runs more slowly: {first_line(error)}")
        return False
    return True
