"""Keep fewer activations for the backward pass, with no knowledge of the architecture.

Much of what a transformer block keeps is one elementwise step from other things that it keeps: a norm's output, a
gate's activation, the gated product. Those are dropped, and worked out again when they are needed. No matrix product
is repeated, and the gradients are the same bit for bit.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_Recipe = Callable[[], Tensor]
_RESHAPES = ("ViewBackward0", "UnsafeViewBackward0")


def fewer_activations() -> AbstractContextManager[Any]:
    """For a forward pass. It does not combine with activation checkpointing, whose tensors can be read only once."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda recipe: recipe())


def _pack(tensor: Tensor) -> _Recipe:
    node, shape = tensor.grad_fn, tensor.shape
    while node and node.name() in _RESHAPES:
        node = node.next_functions[0][0]
    if node and tensor._version == 0 and (recipe := _recipe(node)):  # not if it was changed in place
        return lambda: recipe().reshape(shape)
    return partial(_unchanged, tensor.detach(), tensor._version)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd's own check, which it skips under hooks."""
    if tensor._version != version:
        raise RuntimeError("A tensor that the backward pass needs has been modified by an inplace operation.")
    return tensor


def _recipe(node: Any) -> _Recipe | None:
    """A node's output, from the inputs that it keeps anyway. It runs after its readers, so it still has them."""
    match node.name():
        case "MulBackward0" if all(source for source, _ in node.next_functions):  # or it keeps only one factor
            return lambda: node._saved_self * node._saved_other
        case "_RMSNormBackward":
            return lambda: functional.rms_norm(node.saved_tensors[0], node.shape, node.saved_tensors[1], node.eps)
        case "SiluBackward0":
            return lambda: functional.silu(node._saved_self)
        case "GeluBackward0":
            return lambda: functional.gelu(node._saved_self, approximate=node._saved_approximate)
    return None
