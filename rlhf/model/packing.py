"""Packs: many sequences as one flat row of tokens, each shared prefix stored once.

A pack is a tree written depth first. A token therefore sees exactly the earlier tokens whose subtree it
lies in, and one number a token, `reach`, the end of its subtree, describes the whole mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from rlhf.group import Tokens, shared_length
from rlhf.model.attention import Layer, additive_mask, soft_cap


@dataclass
class Pack:
    """The layout for training and for prefill. Its tensors are [tokens]."""

    tokens: Tensor
    positions: Tensor
    reach: Tensor
    paths: list[Tensor]
    """For each sequence, where its tokens lie in the pack."""
    _masks: dict[int | None, list[Tensor]] = field(default_factory=dict)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend tile by tile: a run of queries, against only the keys that one of them can see."""
        tiles, all_keys = self._tiles
        if layer.window not in self._masks:
            self._masks[layer.window] = [
                additive_mask(self.visible(queries[:, None], keys, layer.window), query.dtype)
                for queries, keys in tiles
            ]
        # One gather and one split, since slices would each cost a full-size gradient.
        key_counts = [len(keys) for _, keys in tiles]
        parts = zip(
            query.transpose(0, 1).split([len(queries) for queries, _ in tiles]),
            key.transpose(0, 1).index_select(0, all_keys).split(key_counts),
            value.transpose(0, 1).index_select(0, all_keys).split(key_counts),
            self._masks[layer.window],
            strict=True,
        )
        return torch.cat([_attend_tile(layer, *part) for part in parts])

    def visible(self, query: Tensor, key: Tensor, window: int | None) -> Tensor:
        """Whether the token at place `query` sees the one at place `key`."""
        is_ancestor = (key <= query) & (query < self.reach[key])
        if window is None:
            return is_ancestor
        return is_ancestor & (self.positions[query] - self.positions[key] < window)

    @cached_property
    def _tiles(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        # Small tiles skip more of the masked work; a GPU would rather have few launches.
        size = 128 if self.tokens.is_cpu else 1024
        size = max(size, int(self.positions.max()) // 8)  # so that the copies of keys stay linear in length
        places = torch.arange(len(self.tokens), device=self.tokens.device)
        tiles = []
        for start in range(0, len(places), size):
            earlier = places[: start + size]
            tiles.append((earlier[start:], earlier[self.reach[: start + size] > start]))
        return tiles, torch.cat([keys for _, keys in tiles])


def _attend_tile(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """[queries, heads, D], twice [keys, KV heads, D], and [queries, keys] → [queries, heads, D]."""
    query, key, value = (each.transpose(0, 1).unsqueeze(0) for each in (query, key, value))
    sharing = query.shape[1] // key.shape[1]
    grouped = query.is_cpu and layer.softcap is None  # CUDA's masked kernel needs a key head a query head
    if not grouped:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    if layer.softcap is None:
        output = functional.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=grouped)
    else:
        scores = soft_cap(query @ key.mT * layer.scale, layer.softcap) + mask
        output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    return output.squeeze(0).transpose(0, 1)


def pack(sequences: Sequence[Tokens], device: torch.device) -> Pack:
    """Take sequences in sorted order, so that each adds only what it does not share with the one before."""
    tokens: Tokens = []
    positions: list[int] = []
    reach = torch.empty(sum(map(len, sequences)), dtype=torch.long)
    previous: Tokens = []
    path = torch.empty(0, dtype=torch.long)
    paths = [path] * len(sequences)
    for index, sequence in sorted(enumerate(sequences), key=lambda pair: pair[1]):
        shared, start = shared_length(previous, sequence), len(tokens)
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        previous, path = sequence, torch.cat([path[:shared], torch.arange(start, len(tokens))])
        paths[index] = path
        reach[path] = len(tokens)
    return Pack(
        torch.tensor(tokens, device=device),
        torch.tensor(positions, device=device),
        reach[: len(tokens)].to(device),
        list(torch.cat(paths).to(device).split([len(path) for path in paths])),
    )
