"""RMSNorm, the rotary embedding and a GPU's SwiGLU gate in fewer passes over memory.

A layer is replaced only if it is seen to compute the same function. All work in fp32, whatever the matmuls do.
"""

import inspect
from collections.abc import Callable, Collection
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhf.model.kernels import gpu
from rlhf.model.kernels.precision import compute_dtype

_ROTARY = "apply_rotary_pos_emb"


def fuse_layers(model: nn.Module, feed_matmuls: Collection[nn.Module]) -> list[nn.Module]:
    """Returns the layers that were changed. Norms in `feed_matmuls` cast their output once for all its readers."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for layer in model.modules():
        if forward := _with_fused_rotary(type(layer).forward):
            forwards[layer] = partial(forward, layer)
        elif formula := _norm_formula(layer):
            forwards[layer] = partial(_norm, layer, *formula, layer in feed_matmuls)
        elif _is_swiglu_on_a_gpu(layer):
            forwards[layer] = partial(_swiglu, layer)
    for layer, forward in forwards.items():
        layer.forward = forward
    return list(forwards)


def _norm_formula(layer: nn.Module) -> tuple[float, int] | None:
    """The ε and offset for which the layer is x / √(mean x² + ε) × (offset + weight). Gemma's offset is 1."""
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    shapes = {name: weight.shape for name, weight in layer.named_parameters()}
    if not isinstance(eps, float) or list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return None
    if len(inspect.signature(layer.forward).parameters) != 1:
        return None
    weight: Tensor = layer.weight  # type: ignore[assignment]
    inputs = (1 + _wavy(1, 2, len(weight)).to(weight.device)) * eps**0.5  # At this size, ε matters.
    expected = layer(inputs).float()
    matches = (each for each in (0, 1) if torch.allclose(_norm(layer, eps, each, False, inputs), expected, 1e-4, 1e-6))
    return next(((eps, offset) for offset in matches), None)


def _norm(layer: Any, eps: float, offset: int, casts: bool, inputs: Tensor) -> Tensor:
    weight = layer.weight + offset if offset else layer.weight
    dtype = compute_dtype(inputs) if casts else torch.float32
    if gpu.runs_on(inputs.device):
        return gpu.rms_norm(inputs, weight, eps, dtype)
    if inputs.is_cpu and torch.is_grad_enabled():
        output = _RMSNorm.apply(inputs.float(), weight, eps)
    else:
        output = functional.rms_norm(inputs.float(), weight.shape, weight, eps)
    return output.to(dtype)


class _RMSNorm(torch.autograd.Function):
    """On a CPU, torch has no fused gradient for RMSNorm. It has one for LayerNorm, which differs by one term."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.shape, ctx.eps = weight.shape, eps
        return functional.rms_norm(inputs, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        scale = (torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / len(weight) + ctx.eps).rsqrt()
        needed = [True, ctx.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, needed
        )
        # LayerNorm's gradient takes off the mean of grad × weight, for the centring that RMSNorm does not do.
        return grad_inputs.add_((grad @ weight)[..., None] * scale / len(weight)), grad_weight, None


def _is_swiglu_on_a_gpu(layer: Any) -> bool:
    if {name for name, _ in layer.named_children()} != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    device = layer.gate_proj.weight.device
    if not gpu.runs_on(device) or len(inspect.signature(layer.forward).parameters) != 1:
        return False
    inputs = 30 * _wavy(1, 2, layer.gate_proj.in_features).to(device)  # Large enough to meet any clamp.
    return all(
        torch.dist(_swiglu(layer, each), expected := layer(each)) < 1e-5 * expected.norm()
        for each in (inputs, inputs / 30)
    )


def _swiglu(layer: Any, inputs: Tensor) -> Tensor:
    return layer.down_proj(gpu.swiglu(layer.gate_proj(inputs), layer.up_proj(inputs)))


@cache
def _with_fused_rotary(method: Callable[..., Any]) -> Callable[..., Any] | None:
    """An attention class's own `forward`, calling our rotary embedding. The class and its module are left alone."""
    forward = inspect.unwrap(method)
    if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
        return None
    if _ROTARY not in forward.__globals__:
        return None
    stock, operands = forward.__globals__[_ROTARY], (_wavy(1, 4, 3, 8), _wavy(1, 2, 3, 8), *_wavy(2, 1, 3, 8))
    try:
        torch.testing.assert_close(_rotary(stock, *operands), stock(*operands))
    except Exception:  # Some families take other arguments, or pair the dimensions in another way.
        return None
    names = forward.__globals__ | {_ROTARY: partial(_rotary, stock)}
    fused = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    fused.__kwdefaults__ = forward.__kwdefaults__
    return fused


def _rotary(stock: Callable[..., Any], *operands: Tensor, **options: Any) -> Any:
    """Queries and keys [1, heads, tokens, D], and cosines and sines [1, tokens, D] → the rotated queries and keys."""
    if options or len(operands) != 4 or operands[0].shape[-1] != operands[2].shape[-1]:
        return stock(*operands, **options)
    query, key, cos, sin = operands
    if gpu.runs_on(query.device) and len(query) == 1 and cos.shape == (1, *key.shape[2:]) == (1, *query.shape[2:]):
        return gpu.rotate(query, key, cos, sin, compute_dtype(query))
    both, cos, sin = torch.cat([query, key], 1).float(), cos.unsqueeze(1), sin.unsqueeze(1)
    rotated = _Rotation.apply(both, cos, sin) if both.requires_grad else _rotate(both, cos, sin)
    return rotated.split_with_sizes([query.shape[1], key.shape[1]], 1)


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated = vectors * cos
    (first, second), (new_first, new_second), sines = (each.chunk(2, -1) for each in (vectors, rotated, sin))
    new_first.addcmul_(second, sines[0], value=-1)
    new_second.addcmul_(first, sines[1])
    return rotated


class _Rotation(torch.autograd.Function):
    """The gradient is the rotation the other way."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(vectors, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None


def _wavy(*shape: int) -> Tensor:
    """Uneven numbers that take nothing from any random generator."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).square().sin().view(shape)
