"""The KV store, and the layout that fills it with prompts.

A prompt's keys and values are stored once, in a slot, and read once per step for its whole group.
Each running completion has a row for its own, which an episode keeps from turn to turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rlhf.model.attention.interface import AttentionShape, Layer, key_dtype
from rlhf.model.attention.packing import Pack


def bytes_per_token(shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device) -> int:
    """For a prompt's token. A completion's takes no more."""
    numbers = sum(shape.kv_heads * (shape.key_size + shape.value_size) for shape in shapes)
    return numbers * key_dtype(dtype, device).itemsize


@dataclass
class LayerStore:
    """Prompts are [slots, KV heads, prompt length, D], and completions [rows, KV heads, new tokens, D]."""

    prompt_keys: Tensor
    prompt_values: Tensor
    keys: Tensor
    values: Tensor


@dataclass
class KVStore:
    """Fixed in size. Each layer's tensors take their shape and dtype from the first keys that it is given.

    Prompts' values share the keys' dtype, since a CPU's bf16 matmul would first copy the part that it reads.
    """

    slots: int
    prompt_length: int
    rows: int
    new_tokens: int
    layers: dict[int, LayerStore] = field(default_factory=dict)

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerStore:
        if index not in self.layers:
            # Zeros, because a masked place is still multiplied, and 0 × NaN is NaN.
            prompts, rows = (self.slots, len(key), self.prompt_length), (self.rows, len(key), self.new_tokens)
            self.layers[index] = LayerStore(
                key.new_zeros(*prompts, key.shape[-1]),
                key.new_zeros(*prompts, value.shape[-1]),
                key.new_zeros(*rows, key.shape[-1]),
                value.new_zeros(*rows, value.shape[-1]),
            )
        return self.layers[index]

    def clear(self) -> None:
        for layer in self.layers.values():
            for stored in vars(layer).values():
                stored.zero_()

    def grown(self, new_tokens: int) -> "KVStore":
        """A store with longer rows, which takes over this one's contents."""
        padding = (0, 0, 0, new_tokens - self.new_tokens)
        for layer in self.layers.values():
            layer.keys, layer.values = functional.pad(layer.keys, padding), functional.pad(layer.values, padding)
        return replace(self, new_tokens=new_tokens)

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
        stored.prompt_values[self.slots, :, self.positions] = value.transpose(0, 1)[self.places].to(key.dtype)
        return self.prompts.attend(layer, query, key, value)


class Bucket(NamedTuple):
    """How much of the store a step reads."""

    rows: int
    slots: int
    prompts: int
    generated_lengths: int
