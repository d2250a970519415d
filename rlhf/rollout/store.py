"""The KV store, and the two layouts that fill and read it.

A prompt's keys and values are stored once, in a slot, and read once a step for its whole group.
Each running completion has a row for its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.model.attention import Layer, additive_mask, scores_of, soft_cap
from rlhf.model.packing import Pack


@dataclass
class LayerStore:
    """Prompts are [slots, KV heads, prompt length, D], and completions [rows, KV heads, new tokens, D]."""

    prompt_keys: Tensor
    prompt_values: Tensor
    keys: Tensor
    values: Tensor


@dataclass
class KVStore:
    """Fixed in size. Each layer's tensors take their shape from the first keys that it is given."""

    slots: int
    prompt_length: int
    rows: int
    new_tokens: int
    layers: dict[int, LayerStore] = field(default_factory=dict)

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerStore:
        if index not in self.layers:
            # Zeros, because a masked place is still multiplied, and 0 × NaN is NaN.
            self.layers[index] = LayerStore(
                *(
                    like.new_zeros(count, like.shape[0], length, like.shape[-1])
                    for count, length in ((self.slots, self.prompt_length), (self.rows, self.new_tokens))
                    for like in (key, value)
                )
            )
        return self.layers[index]

    def move_rows(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for layer in self.layers.values():
            for stored in (layer.keys, layer.values):
                stored[targets, :, :length] = stored[sources, :, :length]


class Prefill:
    """Attends over a pack of prompts, and keeps each prompt's keys and values in its slot."""

    def __init__(self, store: KVStore, prompts: Pack, slots: list[int]) -> None:
        self.store, self.prompts = store, prompts
        self.places = torch.cat(prompts.paths)
        self.positions = prompts.positions[self.places]
        self.slots = torch.cat([torch.full_like(path, slot) for path, slot in zip(prompts.paths, slots, strict=True)])

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self.store.layer(layer.index, key, value)
        stored.prompt_keys[self.slots, :, self.positions] = key.transpose(0, 1)[self.places]
        stored.prompt_values[self.slots, :, self.positions] = value.transpose(0, 1)[self.places]
        return self.prompts.attend(layer, query, key, value)


class Span(NamedTuple):
    """How much of the store a step reads."""

    rows: int
    slots: int
    prompts: int
    ages: int


@dataclass
class Decode:
    """One new token for each running row. Tensors are [rows]."""

    store: KVStore
    span: Span
    slots: Tensor
    members: Tensor
    occupants: Tensor
    """The row of each member of each slot's group, or any row if it is not running. [slots, group size]."""
    prompt_lengths: Tensor
    ages: Tensor
    """How many of its own tokens each row has stored."""
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows = torch.arange(len(self.ages), device=self.ages.device)
        self.positions = self.prompt_lengths + self.ages

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored, count = self.store.layers[layer.index], len(self.rows)
        stored.keys[self.rows, :, self.ages] = key.transpose(0, 1)
        stored.values[self.rows, :, self.ages] = value.transpose(0, 1)
        prompts = slice(self.span.slots), slice(None), slice(self.span.prompts)
        own = slice(count), slice(None), slice(self.span.ages)

        # The query heads that share a KV head act as that many queries: [rows, KV heads, sharing, D].
        query = query.transpose(0, 1).unflatten(1, (len(key), -1)) * layer.scale
        scores = [self._by_group(scores_of, query, stored.prompt_keys[prompts]), scores_of(query, stored.keys[own])]
        masked = soft_cap(torch.cat(scores, -1), layer.softcap) + self._mask(layer.window)
        weights = masked.softmax(-1).to(value.dtype)
        on_prompt, on_own = weights.split([self.span.prompts, self.span.ages], -1)
        output = self._by_group(torch.matmul, on_prompt, stored.prompt_values[prompts]) + on_own @ stored.values[own]
        return output.flatten(1, 2)

    def _by_group(self, times: Callable[[Tensor, Tensor], Tensor], rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its prompt's matrix, as one product a prompt."""
        seated = rows[self.occupants].transpose(1, 2)  # [slots, KV heads, group size, sharing, width]
        products = times(seated.flatten(2, 3), matrices)
        return products.unflatten(2, seated.shape[2:4])[self.slots, :, self.members]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            in_prompt = torch.arange(self.span.prompts, device=self.ages.device)
            in_own = torch.arange(self.span.ages, device=self.ages.device)
            visible = torch.cat([in_prompt < self.prompt_lengths[:, None], in_own <= self.ages[:, None]], 1)
            if window is not None:
                distances = [self.positions[:, None] - in_prompt, self.ages[:, None] - in_own]
                visible &= torch.cat(distances, 1) < window
            self._masks[window] = additive_mask(visible)[:, None, None]
        return self._masks[window]
