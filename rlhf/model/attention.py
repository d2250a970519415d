"""The one function registered with transformers. It hands attention to the layout of the current call."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from classic.runtime.matmul import batched_linear

LAYOUT_ATTENTION = "tandem_layout"


@dataclass(frozen=True)
class Layer:
    """How one layer attends. transformers builds no mask for us, so all of this is the layout's job."""

    index: int
    scale: float
    window: int | None
    softcap: float | None


class Layout(Protocol):
    """Knows which of a flat row of tokens may see which."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[heads, tokens, D], and twice [KV heads, tokens, D] → [tokens, heads, D]."""


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else cap * torch.tanh(scores / cap)


def additive_mask(visible: Tensor) -> Tensor:
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, -torch.inf)


def scores_of(queries: Tensor, keys: Tensor) -> Tensor:
    """[..., N, D], [..., K, D] → [..., N, K] in fp32. Qwen2's keys are so large that bf16 would blur the scores."""
    left, right = queries.flatten(0, -3), keys.flatten(0, -3)
    with torch.autocast(left.device.type, enabled=False) if left.dtype != torch.float32 else nullcontext():
        if left.is_cuda and left.dtype != torch.float32:
            scores = torch.bmm(left, right.mT, out_dtype=torch.float32)
        else:
            scores = batched_linear(left.float(), right.float())
    return scores.unflatten(0, queries.shape[:-2])


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(module.layer_idx, scale, sliding_window, softcap)  # type: ignore[arg-type]
    # Under autocast, the rotary embedding leaves queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return layout.attend(layer, query.squeeze(0), key.squeeze(0), value.squeeze(0)).unsqueeze(0), None


AttentionInterface.register(LAYOUT_ATTENTION, _attend)
