"""Half precision over fp32 weights: the rounded copies that matmuls read, and a way back to fp32 for checks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from classic.runtime.kernels.private import version_of

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_NOISE_LENGTH = 2**20
# For each weight that may keep a rounded copy: that copy and the weight's version, or None before it is made.
_copies = WeakIdKeyDictionary()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(inputs: Tensor) -> torch.dtype:
    """What a matmul on these inputs should run in: autocast's dtype, or else fp32."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight in `dtype`, rounded up or down at random, so that each value is right on average.

    Most checkpoints are saved in bf16, and fine-tuning moves a weight by less than the gap between two bf16 values.
    Rounding to the nearest would give back the untrained weight. The noise is fixed, so the result is repeatable,
    and a value that `dtype` holds exactly is never changed.
    """
    weight = weight.detach()
    if weight.dtype != torch.float32 or dtype == torch.float32:
        return weight.to(dtype)
    bits = _DROPPED_BITS[dtype]
    noise, result = _noise(bits, weight.device), weight.new_empty(weight.shape, dtype=dtype)
    sources, targets = weight.reshape(-1).view(torch.int32).split(len(noise)), result.view(-1).split(len(noise))
    for source, target in zip(sources, targets, strict=True):
        target.copy_((source + noise[: len(source)]).bitwise_and_(-(2**bits)).view(torch.float32))
    return result


@cache
def _noise(bits: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).randint(2**bits, size=_NOISE_LENGTH, dtype=np.int32)).to(device)


def keep_rounded_copies(weights: Iterable[Tensor]) -> None:
    """Let these weights be rounded once for all micro-batches. FSDP's are not, as they are whole only for a moment."""
    _copies.update((weight, None) for weight in weights)


def drop_rounded_copies(weights: Iterable[Tensor]) -> None:
    """Call this after changing the weights. Fused optimisers do not advance a tensor's version."""
    keep_rounded_copies([weight for weight in weights if weight in _copies])


def rounded_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`rounded`, from the copy that is kept if there is one. It has no gradient."""
    if weight.dtype == dtype or dtype == torch.float32 or weight not in _copies:
        return rounded(weight, dtype)
    copy, version = _copies[weight] or (None, None)
    if copy is None or (copy.dtype, version) != (dtype, version_of(weight)):
        with torch.inference_mode(False):  # A later backward pass may need it.
            copy = rounded(weight, dtype)
        _copies[weight] = copy, version_of(weight)
    return copy


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`rounded_copy`, with its gradient passed on to the weight."""
    if weight.dtype == dtype:
        return weight
    return _Cast.apply(weight, dtype) if weight.requires_grad else rounded_copy(weight, dtype)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return rounded_copy(weight, dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@contextmanager
def widened(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Hold the weights in fp32, a block's only while it runs, since the whole model might not fit that way."""
    running = ExitStack()

    def widen(block: nn.Module, _inputs: Any) -> None:
        running.enter_context(_in_float32(block.parameters()))

    in_blocks = {weight for block in blocks for weight in block.parameters()}
    with running, _in_float32(set(model.parameters()) - in_blocks), ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(widen))
            hooks.enter_context(block.register_forward_hook(lambda *_: running.close(), always_call=True))
        yield


@contextmanager
def _in_float32(weights: Iterable[Tensor]) -> Iterator[None]:
    originals = [(weight, weight.data) for weight in weights if weight.dtype in _DROPPED_BITS]
    try:
        for weight, data in originals:
            weight.data = data.float()
        yield
    finally:
        for weight, data in originals:
            weight.data = data
