"""Attention over a pack on a GPU, by FlexAttention: one kernel, which skips the blocks that nothing sees."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rlhf.model.attention import Layer, soft_cap

BLOCK = 128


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
    filled = (
        functional.pad(each, (0, 0, 0, _filled(tokens) - tokens)).contiguous()[None] for each in (query, key, value)
    )
    kernel: Any = _compiled() if query.is_cuda else flex_attention
    output = kernel(*filled, score_mod=_capping(layer.softcap), block_mask=mask, scale=layer.scale, enable_gqa=True)
    return output[0, :, :tokens].transpose(0, 1)


def _filled(tokens: int) -> int:
    """Whole blocks, and at least two, since the compiler makes a kernel of its own for one."""
    return max(2 * BLOCK, tokens + -tokens % BLOCK)


@cache
def _compiled() -> Callable[..., Any]:
    # Each head count, dtype and gradient mode is a variant, and past torch's limit of 8 a whole graph is an error.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
    return torch.compile(flex_attention, fullgraph=True)


@cache
def _capping(cap: float | None) -> Callable[..., Tensor] | None:
    return None if cap is None else lambda score, _batch, _head, _query, _key: soft_cap(score, cap)
