"""Attention in a decode step: each running row's one new token, against its group's prompt and its own tokens."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from rlhf.model.attention.interface import Layer, additive_mask, scores_of, soft_cap
from rlhf.model.kernels import gpu
from rlhf.rollout.engine.store import Bucket, KVStore


@dataclass
class Decode:
    """One new token for each running row. Tensors are [rows]."""

    store: KVStore
    bucket: Bucket
    slots: Tensor
    members: Tensor
    row_of_member: Tensor
    """The row of each member of each slot's group, or any row if it is not running. [slots, group size]."""
    prompt_lengths: Tensor
    generated_lengths: Tensor
    """How many of its own tokens each row has stored."""
    _indices: dict[tuple[int, int], "_Indices"] = field(default_factory=dict)
    _masks: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.positions = self.prompt_lengths + self.generated_lengths

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored, bucket, kv_heads = self.store.layers[layer.index], self.bucket, len(key)
        if gpu.runs_on(query.device):
            tensors = stored.prompt_keys, stored.prompt_values, stored.keys, stored.values
            rows = self.slots, self.prompt_lengths, self.generated_lengths
            return gpu.attend_to_store(layer, query, key, value, tensors, rows)
        index = self._indices.get((len(query), kv_heads)) or self._index(len(query), kv_heads)
        stored.keys.flatten(0, 2).index_put_((index.new_places,), key)
        stored.values.flatten(0, 2).index_put_((index.new_places,), value)
        keys = stored.keys[: bucket.rows, :, : bucket.generated_lengths].flatten(0, 1)
        prompt_keys = stored.prompt_keys[: bucket.slots, :, : bucket.prompts].flatten(0, 1)

        # The query heads that share a KV head act as that many queries: [rows × KV heads, sharing, D].
        query = query.transpose(0, 1).reshape(len(keys), -1, query.shape[-1])
        on_prompt = index.by_row(_scores(index.by_prompt(query), prompt_keys))
        scores, mask = torch.cat([on_prompt, _scores(query, keys)], -1), self._mask(kv_heads, layer.window)
        if layer.softcap is None:
            scores = torch.add(mask, scores, alpha=layer.scale)
        else:
            scores = mask + soft_cap(scores * layer.scale, layer.softcap)
        on_prompt, on_own = (
            scores.softmax(-1).to(key.dtype).split_with_sizes([bucket.prompts, bucket.generated_lengths], -1)
        )
        if index.prompt_places is None:
            prompt_values = stored.prompt_values[: bucket.slots, :, : bucket.prompts].flatten(0, 1)
            output = index.by_row(torch.bmm(index.by_prompt(on_prompt), prompt_values))
        else:
            output = index.prompt_places.weighted_sums(on_prompt, stored.prompt_values)
        if index.own_places is None:
            output.baddbmm_(on_own, stored.values[: bucket.rows, :, : bucket.generated_lengths].flatten(0, 1))
        else:
            output += index.own_places.weighted_sums(on_own, stored.values)
        return output.view(bucket.rows, -1, output.shape[-1])

    def _index(self, heads: int, kv_heads: int) -> "_Indices":
        rows, kv = (torch.arange(count, device=self.generated_lengths.device) for count in (self.bucket.rows, kv_heads))
        group_size, starts = self.row_of_member.shape[1], (rows[:, None] * kv_heads + kv) * self.store.new_tokens
        own_places = prompt_places = None
        if self.generated_lengths.is_cpu:
            own_places = _Places.of(starts, self.generated_lengths, self.bucket.generated_lengths, heads)
            if group_size == 1:  # A larger group is better off reading its prompt once, in a matmul.
                prompt_starts = (self.slots[:, None] * kv_heads + kv) * self.store.prompt_length
                prompt_places = _Places.of(prompt_starts, self.prompt_lengths - 1, self.bucket.prompts, heads)
        self._indices[heads, kv_heads] = _Indices(
            starts.T + self.generated_lengths,
            own_places,
            prompt_places,
            (self.row_of_member[:, None] * kv_heads + kv[:, None]).flatten(),
            ((self.slots[:, None] * kv_heads + kv) * group_size + self.members[:, None]).flatten(),
            group_size,
        )
        return self._indices[heads, kv_heads]

    def _mask(self, kv_heads: int, window: int | None) -> Tensor:
        if (kv_heads, window) not in self._masks:
            in_prompt = torch.arange(self.bucket.prompts, device=self.generated_lengths.device)
            in_own = torch.arange(self.bucket.generated_lengths, device=self.generated_lengths.device)
            visible = torch.cat(
                [in_prompt < self.prompt_lengths[:, None], in_own <= self.generated_lengths[:, None]], 1
            )
            if window is not None:
                distances = [self.positions[:, None] - in_prompt, self.generated_lengths[:, None] - in_own]
                visible &= torch.cat(distances, 1) < window
            self._masks[kv_heads, window] = (
                additive_mask(visible)[:, None].expand(-1, kv_heads, -1).reshape(len(visible) * kv_heads, 1, -1)
            )
        return self._masks[kv_heads, window]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """With only a few queries, a CPU is faster when the keys are on the left."""
    return torch.bmm(keys, queries.mT).mT if keys.is_cpu and queries.shape[1] < 8 else scores_of(queries, keys)


@dataclass(frozen=True)
class _Places:
    """Where each query's values are stored. A CPU sums them by index twice as fast as by a matmul of so few rows."""

    indices: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, starts: Tensor, lasts: Tensor, width: int, heads: int) -> "_Places":
        """From each run's start [rows, KV heads] and last position [rows]. Masked places repeat that, in the cache."""
        positions = torch.minimum(torch.arange(width), lasts.clamp(min=0)[:, None])
        indices = (starts[..., None] + positions[:, None]).repeat_interleave(heads // starts.shape[1], 1).flatten()
        return cls(indices, torch.arange(0, len(indices), width))

    def weighted_sums(self, weights: Tensor, values: Tensor) -> Tensor:
        """[rows × KV heads, sharing, width] and the store's values → [rows × KV heads, sharing, D]."""
        table, narrow = values.flatten(0, 2), weights.to(values.dtype).flatten()
        sums = functional.embedding_bag(self.indices, table, self.offsets, mode="sum", per_sample_weights=narrow)
        return sums.view(*weights.shape[:2], -1)


@dataclass(frozen=True)
class _Indices:
    """What all layers of a step share. With them, a group meets its prompt in one matmul for each KV head."""

    new_places: Tensor
    """Where each new key goes among all the stored ones. [KV heads, rows]."""
    own_places: _Places | None
    """None where a matmul is the faster way to sum these values."""
    prompt_places: _Places | None
    rows_of_prompts: Tensor
    places_of_rows: Tensor
    group_size: int

    def by_prompt(self, rows: Tensor) -> Tensor:
        """[rows × KV heads, sharing, W] → [slots × KV heads, group size × sharing, W]."""
        return rows.index_select(0, self.rows_of_prompts).view(-1, self.group_size * rows.shape[1], rows.shape[2])

    def by_row(self, groups: Tensor) -> Tensor:
        """The other way."""
        return groups.reshape(len(self.rows_of_prompts), -1, groups.shape[2]).index_select(0, self.places_of_rows)
