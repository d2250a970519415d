"""Packs: many sequences as one flat row of tokens, each shared prefix stored once.

A pack is a tree written depth first. A token therefore sees exactly the earlier tokens whose subtree it
lies in, and one number per token, `reach`, the end of its subtree, describes the whole mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlhf.model.attention.flex import attend_in_blocks, block_mask
from rlhf.model.attention.interface import Layer, additive_mask
from rlhf.model.attention.tiles import Tile, attend_in_tiles
from rlhf.types import Tokens, shared_length


@dataclass
class Pack:
    """The layout for training and for prefill. Its tensors are [tokens]."""

    tokens: Tensor
    positions: Tensor
    reach: Tensor
    paths: list[Tensor]
    """For each sequence, where its tokens lie in the pack."""
    in_blocks: bool = False
    """Whether to attend by FlexAttention."""
    _plans: dict[int | None, Any] = field(default_factory=dict)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (window := layer.window) not in self._plans:
            self._plans[window] = (
                block_mask(self.reach, self.positions, window) if self.in_blocks else self.tiles(window)
            )
        return (attend_in_blocks if self.in_blocks else attend_in_tiles)(self._plans[window], layer, query, key, value)

    def visible(self, query: Tensor, key: Tensor, window: int | None) -> Tensor:
        """Whether the token at place `query` sees the one at place `key`."""
        is_ancestor = (key <= query) & (query < self.reach[key])
        if window is None:
            return is_ancestor
        return is_ancestor & (self.positions[query] - self.positions[key] < window)

    def tiles(self, window: int | None, asking: Tensor | None = None) -> list[Tile]:
        """For the queries at the places `asking`, in rising order. By default every token has one."""
        # Small tiles skip more of the masked work; a GPU would rather have few launches.
        size = 128 if self.tokens.is_cpu else 1024
        places = torch.arange(len(self.tokens), device=self.tokens.device)
        asking, tiles = places if asking is None else asking, []
        for queries in (slice(start, start + size) for start in range(0, len(asking), size)):
            keys = places[(places <= asking[queries][-1]) & (self.reach > asking[queries.start])]
            # oneDNN compiles and keeps a kernel for each shape, so there are few. The keys added are masked.
            filler = (0, -len(keys) % 32)
            visible = functional.pad(self.visible(asking[queries, None], keys, window), filler)
            tiles.append(Tile(queries, functional.pad(keys, filler), additive_mask(visible)))
        return tiles


def pack(sequences: Sequence[Tokens], device: torch.device, *, in_blocks: bool = False) -> Pack:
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
        in_blocks,
    )
