"""The one function registered with transformers. It hands attention to the layout of the current call."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from classic.runtime.kernels.matmul import batched_linear

LAYOUT_ATTENTION = "tandem_layout"
# Models pass these on to every attention function, and they do not change what it computes.
_INERT_KEYWORDS = {
    "dropout",
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_router_logits",
}


@dataclass(frozen=True)
class Layer:
    """How one layer attends. transformers builds no mask for us, so all of this is the layout's job."""

    index: int
    scale: float
    window: int | None
    softcap: float | None


@dataclass(frozen=True)
class AttentionShape:
    layer: Layer
    heads: int
    kv_heads: int
    key_size: int
    value_size: int


class Layout(Protocol):
    """Knows which of a flat row of tokens may see which."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[heads, tokens, D], and twice [KV heads, tokens, D] → [tokens, heads, D]."""


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else cap * torch.tanh(scores / cap)


def additive_mask(visible: Tensor) -> Tensor:
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, -torch.inf)


def key_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Scores must be fp32, since Qwen2's keys are so large that bf16 would blur them.

    Only CUDA has a matmul from half precision to fp32, so elsewhere the queries and keys stay in fp32.
    """
    return dtype if device.type == "cuda" else torch.float32


def scores_of(queries: Tensor, keys: Tensor) -> Tensor:
    """[B, N, D], [B, K, D], both in `key_dtype` → [B, N, K] in fp32."""
    if queries.dtype == torch.float32:
        return batched_linear(queries, keys)
    return torch.bmm(queries, keys.mT, out_dtype=torch.float32)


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
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name in others.keys() - _INERT_KEYWORDS if others[name] is not None]:
        raise NotImplementedError(f"attention is given `{min(unknown)}`, which a pack does not apply")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(module.layer_idx, scale, sliding_window, softcap)  # type: ignore[arg-type]
    dtype = key_dtype(value.dtype, value.device)
    with torch.autocast(value.device.type, enabled=False):  # The layouts choose each matmul's dtype.
        output = layout.attend(layer, query.squeeze(0).to(dtype), key.squeeze(0).to(dtype), value.squeeze(0))
    return output.unsqueeze(0), None


AttentionInterface.register(LAYOUT_ATTENTION, _attend)
