"""Attention over a pack on a GPU, by FlexAttention: one kernel, which skips the blocks that nothing sees."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from classic.runtime.kernels.private import compiler_settings
from rlhf.model.attention.interface import Layer, soft_cap

BLOCK = 128


def is_available(device: torch.device) -> bool:
    """Triton supports compute capability 8 and later, which leaves out the T4."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def block_mask(reach: Tensor, positions: Tensor, window: int | None) -> BlockMask:
    """For a pack that is filled up to whole blocks, with tokens that see only themselves."""
    filler = torch.arange(len(reach), _filled(len(reach)), device=reach.device)
    reach, positions = torch.cat([reach, filler + 1]), torch.cat([positions, filler])
    # A tensor, so that layers with and without a window share one compiled kernel.
    farthest = positions.new_tensor(window or torch.iinfo(torch.int32).max)

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < reach[key]) & (positions[query] - positions[key] < farthest)

    starts = torch.arange(0, len(reach), BLOCK, device=reach.device)
    needed = (starts <= starts[:, None]) & (reach.view(-1, BLOCK).amax(1) > starts[:, None])
    counts, first_needed = needed.sum(1).int(), needed.int().argsort(dim=1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(counts[None, None], first_needed[None, None], BLOCK_SIZE=BLOCK, mask_mod=visible)


def attend_in_blocks(mask: BlockMask, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[heads, tokens, D], and twice [KV heads, tokens, D] → [tokens, heads, D]."""
    tokens = query.shape[1]
    query, key = query.to(value.dtype), key.to(value.dtype)
    filled = [
        functional.pad(each[None], (0, 0, 0, _filled(tokens) - tokens)).contiguous() for each in (query, key, value)
    ]
    needs_gradient = torch.is_grad_enabled()
    # Every call asks for every gradient, so that one compiled kernel serves the policy and its reference alike.
    # torch keeps these settings for each thread. A float that it did not specialise on would fail to compile.
    with torch.enable_grad(), compiler_settings(recompile_limit=128, specialize_float=True):
        operands = (each if each.requires_grad else each.requires_grad_() for each in filled)
        output = _kernel()(
            *operands, score_mod=_capping(layer.softcap), block_mask=mask, scale=layer.scale, enable_gqa=True
        )
    return (output if needs_gradient else output.detach())[0, :, :tokens].transpose(0, 1)


def _filled(tokens: int) -> int:
    """Whole blocks, and at least two, since the compiler makes a kernel of its own for one."""
    return max(2 * BLOCK, tokens + -tokens % BLOCK)


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True)


@cache
def _capping(cap: float | None) -> Callable[..., Tensor] | None:
    return None if cap is None else lambda score, _batch, _head, _query, _key: soft_cap(score, cap)
