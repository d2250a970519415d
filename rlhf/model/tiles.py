"""Attention over a pack on any device: a run of queries at a time, against only the keys that one of them sees.

The products are written out, since on x86 torch's fused kernel is bound to MKL and runs at half of oneDNN's speed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from classic.runtime.matmul import batched_linear, prefers_single_matrices
from rlhf.model.attention import Layer, scores_of, soft_cap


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
    """Keeps only its inputs, and works the weights out again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile], layer: Layer) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.tiles, ctx.layer = tiles, layer
        kv_heads, tokens, sharing, _ = query.shape
        output = value.new_empty(tokens, kv_heads, sharing, value.shape[-1])
        for tile, heads, _, _, values, weights, _ in _parts(query, key, value, tiles, layer):
            mixed = batched_linear(weights.to(value.dtype), values.mT)
            output[tile.queries, heads] = mixed.unflatten(1, (-1, sharing)).transpose(0, 1)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        grad, sharing = grad.transpose(0, 1), query.shape[2]
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value))
        for tile, heads, queries, keys, values, weights, slope in _parts(query, key, value, ctx.tiles, ctx.layer):
            grad_output = grad[heads, tile.queries].flatten(1, 2)
            # Through the softmax: w ⊙ (g − w · g)
            grad_scores = batched_linear(grad_output, values).float().mul_(weights)
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            grad_scores = (grad_scores if slope is None else grad_scores.mul_(slope)).to(query.dtype)
            grad_query[heads, tile.queries] = batched_linear(grad_scores, keys.mT).unflatten(1, (-1, sharing))
            for total, left, right in ((grad_key, queries, grad_scores), (grad_value, grad_output, weights)):
                part = batched_linear(left.mT, right.to(left.dtype).mT).mT
                total[heads].index_add_(1, tile.keys, part.float().contiguous())
        return grad_query.mul_(ctx.layer.scale), grad_key.to(key.dtype), grad_value.to(value.dtype), None, None


def _parts(
    query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile], layer: Layer
) -> Iterator[tuple[Tile, slice, Tensor, Tensor, Tensor, Tensor, Tensor | None]]:
    """For each tile and run of KV heads: its scaled queries, keys, values and weights, and the soft cap's slope."""
    for tile in tiles:
        queries = (query[:, tile.queries] * layer.scale).flatten(1, 2)
        keys, values = key.index_select(1, tile.keys), value.index_select(1, tile.keys)
        at_once = 1 if prefers_single_matrices(queries, keys) else len(key)
        for heads in (slice(first, first + at_once) for first in range(0, len(key), at_once)):
            scores = soft_cap(scores_of(queries[heads], keys[heads]), layer.softcap)
            slope = None if layer.softcap is None else 1 - (scores / layer.softcap).square()
            scores.unflatten(1, (len(tile.mask), -1)).add_(tile.mask[:, None])
            yield tile, heads, queries[heads], keys[heads], values[heads], scores.softmax(-1), slope
