"""Attention over a pack on any device: a run of queries at a time, against only the keys that one of them sees.

The matmuls are written out, since on x86 torch's fused kernel is bound to MKL and runs at half of oneDNN's speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from classic.runtime.kernels.matmul import batched_linear, prefers_single_matrices
from classic.runtime.kernels.private import softmax_backward
from rlhf.model.attention.interface import Layer, scores_of, soft_cap

# Attention weights kept for each number in a query. That is all of them where a query sees up to about 600 keys.
_KEPT_PER_QUERY = 10


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: Tensor
    mask: Tensor
    """To add to the scores. [queries, keys]."""


def attend_in_tiles(tiles: Sequence[Tile], layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[heads, tokens, D], and twice [KV heads, tokens, D] → [tokens, heads, D]."""
    # The query heads that share a KV head act as that many more queries: [KV heads, tokens, sharing, D].
    query = query.unflatten(0, (len(key), -1)).transpose(1, 2)
    return _Attention.apply(query, key, value, tiles, layer).flatten(1, 2)


class _Attention(torch.autograd.Function):
    """Keeps a bounded amount of the attention weights, and computes the rest again in the backward pass.

    The scores and the softmax are fp32. All other matmuls are in the values' dtype.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile], layer: Layer) -> Tensor:
        kv_heads, tokens, sharing, _ = query.shape
        output = value.new_empty(tokens, kv_heads, sharing, value.shape[-1])
        kept: list[Tensor] = []
        room = _KEPT_PER_QUERY * query.numel() if any(ctx.needs_input_grad) and layer.softcap is None else 0
        for tile in tiles:
            weights, _ = _weights(tile, layer, query, key, value.dtype)
            mixed = _matmul(weights, value.index_select(1, tile.keys))
            output[tile.queries] = mixed.unflatten(1, (-1, sharing)).transpose(0, 1)
            if (room := room - weights.numel()) >= 0:
                kept.append(weights)
        if any(ctx.needs_input_grad):
            if len(kept) == len(tiles):  # No score is computed again, so these are needed no more exactly.
                query, key = query.to(value.dtype), key.to(value.dtype)
            ctx.save_for_backward(query, key, value, *kept)
            ctx.tiles, ctx.layer = tiles, layer
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        grad, sharing, scale = grad.transpose(0, 1).contiguous(), query.shape[2], ctx.layer.scale
        narrow_query, narrow_key = query.to(value.dtype).contiguous(), key.to(value.dtype)
        grad_query = torch.empty_like(query, dtype=torch.float32)
        grad_key, grad_value = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value))
        for tile, weights in zip_longest(ctx.tiles, kept):
            cap_gradient = None
            if weights is None:
                weights, cap_gradient = _weights(tile, ctx.layer, query, key, value.dtype)
            queries, grad_output = (each[:, tile.queries].flatten(1, 2) for each in (narrow_query, grad))
            grad_weights = _matmul(grad_output, value.index_select(1, tile.keys).mT)
            grad_scores = softmax_backward(grad_weights, weights)
            if cap_gradient is not None:
                grad_scores.mul_(cap_gradient)
            from_keys = _matmul(grad_scores, narrow_key.index_select(1, tile.keys))
            grad_query[:, tile.queries] = from_keys.unflatten(1, (-1, sharing))
            grad_key.index_add_(1, tile.keys, _matmul(grad_scores.mT, queries).float())
            grad_value.index_add_(1, tile.keys, _matmul(weights.mT, grad_output).float())
        return grad_query.mul_(scale), grad_key.mul_(scale), grad_value, None, None


def _weights(tile: Tile, layer: Layer, query: Tensor, key: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A tile's attention weights, and the gradient of the soft cap if there is one. [KV heads, queries, keys]."""
    queries, keys = query[:, tile.queries].flatten(1, 2), key.index_select(1, tile.keys)
    weights = queries.new_empty(len(keys), queries.shape[1], keys.shape[1], dtype=dtype)
    cap_gradient = None if layer.softcap is None else torch.empty_like(weights)
    at_once = 1 if prefers_single_matrices(queries, keys) else len(key)
    for heads in (slice(first, first + at_once) for first in range(0, len(key), at_once)):
        scores, scale = scores_of(queries[heads], keys[heads]), layer.scale
        if layer.softcap is not None and cap_gradient is not None:
            scores, scale = soft_cap(scores * scale, layer.softcap), 1.0
            cap_gradient[heads] = 1 - (scores / layer.softcap).square()
        by_token = scores.unflatten(1, (len(tile.mask), -1))
        torch.add(tile.mask[:, None], by_token, alpha=scale, out=by_token)
        weights[heads] = scores.softmax(-1)
    return weights, cap_gradient


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return batched_linear(left, right.mT)
