"""The layout for the tokens between two turns: they attend to what is stored, and are stored in their turn."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.model.attention.interface import Layer
from rlhf.model.attention.packing import pack
from rlhf.model.attention.tiles import Tile, attend_in_tiles
from rlhf.rollout.engine.scheduler import Stream
from rlhf.rollout.engine.store import KVStore


class Extend:
    """The streams' whole prompts form one pack, so episodes that have gone alike so far are computed once.

    Only the places that some stream lacks get a query. The keys and values of the others are copied from the store.
    """

    def __init__(self, store: KVStore, streams: Sequence[Stream], stored: Sequence[int], device: torch.device) -> None:
        """`stored` is how many tokens each stream's row holds."""
        self.store, self.whole = store, pack([stream.request.prompt for stream in streams], device)
        slots, rows, offsets = torch.full((3, len(self.whole.tokens)), -1, device=device)
        new: list[Tensor] = []
        for stream, count, path in zip(streams, stored, self.whole.paths, strict=True):
            first, known, row = stream.prompt_length, stream.prompt_length + count, stream.row or 0
            own, added = path[first:known], path[known:]
            slots[path[:first]], rows[own], offsets[own] = stream.slot, row, first
            new.append(torch.stack([added, torch.full_like(added, row), self.whole.positions[added] - first]))
        new_places, *self.new_in_rows = torch.cat(new, 1)
        self.asking, self.query_of_new = new_places.unique(return_inverse=True)
        self.tokens, self.positions = self.whole.tokens[self.asking], self.whole.positions[self.asking]
        self.last_queries = torch.searchsorted(self.asking, torch.stack([path[-1] for path in self.whole.paths]))

        (in_prompts,), (in_rows,) = (torch.where(each >= 0) for each in (slots, rows))
        self.from_prompts = in_prompts, slots[in_prompts], self.whole.positions[in_prompts]
        self.from_rows = in_rows, rows[in_rows], self.whole.positions[in_rows] - offsets[in_rows]
        self._tiles: dict[int | None, list[Tile]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window not in self._tiles:
            self._tiles[layer.window] = self.whole.tiles(layer.window, self.asking)
        stored = self.store.layers[layer.index]
        keys = self._joined(stored.prompt_keys, stored.keys, key)
        values = self._joined(stored.prompt_values, stored.values, value)
        return attend_in_tiles(self._tiles[layer.window], layer, query, keys, values)

    def _joined(self, prompts: Tensor, rows: Tensor, new: Tensor) -> Tensor:
        """Store the new keys or values, and return those of the whole pack. → [KV heads, places, D]."""
        new = new.transpose(0, 1)
        joined = new.new_empty(len(self.whole.tokens), *new.shape[1:])
        for source, (places, owners, positions) in ((prompts, self.from_prompts), (rows, self.from_rows)):
            joined[places] = source[owners, :, positions].to(new.dtype)
        joined[self.asking] = new
        owners, positions = self.new_in_rows
        rows[owners, :, positions] = new[self.query_of_new]
        return joined.transpose(0, 1)
