"""Attention in a decode step as one kernel. It reads only the keys that each row has, and stores the new ones."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from rlhf.model.attention.interface import Layer

# Of keys and values at a time. With two such blocks in flight, it fits the shared memory of any GPU that Triton knows.
_BLOCK_BYTES = 2**15


def attend_to_store(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, stored: Sequence[Tensor], rows: Sequence[Tensor]
) -> Tensor:
    """[heads, rows, D], and twice [KV heads, rows, D] → [rows, heads, D].

    `stored` is the prompts' keys and values and the completions'. `rows` is each row's slot, the length of its prompt,
    and how many tokens of its own it has stored.
    """
    (heads, count, key_size), (kv_heads, _, value_size) = query.shape, value.shape
    sizes = heads // kv_heads, key_size, value_size
    padded = [max(16, triton.next_power_of_2(size)) for size in sizes]  # The smallest matmul is 16 × 16.
    block = min(max(_BLOCK_BYTES // (2 * max(padded[1:]) * value.element_size()), 16), 128)
    output = value.new_empty(count, heads, value_size)
    _attend[count, kv_heads](
        (query, key, value),
        (query.stride(), key.stride(), value.stride()),
        tuple(stored),
        (stored[0].shape[2], stored[2].shape[2]),
        tuple(rows),
        output,
        float(layer.scale),
        layer.softcap,
        layer.window,
        *sizes,
        *padded,
        block,
        num_stages=2,
    )
    return output


@triton.jit
def _attend(
    new,
    strides,
    stored,
    capacities,
    rows,
    output,
    scale,
    cap,
    window,
    sharing: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    head_block: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    block: tl.constexpr,
):
    """For one row and one KV head, with all of the query heads that share it."""
    row, kv_head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slot, prompt_length, own_length = tl.load(rows[0] + row), tl.load(rows[1] + row), tl.load(rows[2] + row)
    in_key, in_value, member = tl.arange(0, key_block), tl.arange(0, value_block), tl.arange(0, head_block)[:, None]
    is_key, is_value, heads = in_key < key_size, in_value < value_size, kv_head * sharing + member
    query = tl.load(_vector(new[0], strides[0], heads, row, in_key[None, :]), (member < sharing) & is_key[None, :], 0)
    key = tl.load(_vector(new[1], strides[1], kv_head, row, in_key), is_key, 0)
    value = tl.load(_vector(new[2], strides[2], kv_head, row, in_value), is_value, 0)

    # The running softmax starts from the new token, which every query sees.
    peak = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1) * scale, cap)
    total, mixed = (
        tl.full([head_block], 1, tl.float32),
        tl.zeros([head_block, value_block], tl.float32) + value[None, :],
    )
    starts = (slot * kv_heads + kv_head) * capacities[0], (row * kv_heads + kv_head) * capacities[1]
    lengths, distances = (prompt_length, own_length), (prompt_length + own_length, own_length)
    for part in tl.static_range(2):  # The prompt, and then the row's own tokens.
        keys, values = stored[2 * part] + starts[part] * key_size, stored[2 * part + 1] + starts[part] * value_size
        first, length = 0, lengths[part].to(tl.int32)
        if window is not None:
            first = tl.maximum(distances[part] - window + 1, 0).to(tl.int32)
        for start in range(first, length, block):
            places = start + tl.arange(0, block)
            is_seen = places < length
            seen_keys = tl.load(
                keys + places[None, :] * key_size + in_key[:, None], is_seen[None, :] & is_key[:, None], 0
            )
            scores = _capped(tl.dot(query, seen_keys, input_precision="ieee") * scale, cap)
            scores = tl.where(is_seen[None, :], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            seen_values = tl.load(
                values + places[:, None] * value_size + in_value[None, :], is_seen[:, None] & is_value[None, :], 0
            )
            mixed = tl.dot(weights.to(seen_values.dtype), seen_values, mixed * decay[:, None], input_precision="ieee")
            peak, total = new_peak, total * decay + tl.sum(weights, 1)

    tl.store(stored[2] + (starts[1] + own_length) * key_size + in_key, key, is_key)
    tl.store(stored[3] + (starts[1] + own_length) * value_size + in_value, value, is_value)
    output += (row * kv_heads * sharing + heads) * value_size + in_value[None, :]
    tl.store(output, mixed / total[:, None], (member < sharing) & is_value[None, :])


@triton.jit
def _vector(tensor, strides, head, row, columns):
    return tensor + head * strides[0] + row * strides[1] + columns * strides[2]


@triton.jit
def _capped(scores, cap):
    if cap is not None:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    return scores
