"""Private names of torch, transformers and gymnasium. A release that lacks one gets the public way."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_AUTOGRAD_ENGINE = getattr(torch.autograd.Variable, "_execution_engine", None)
_FLATTEN = getattr(torch._utils, "_flatten_dense_tensors", None)
_FUSED_ADAM = getattr(torch, "_fused_adam_", None)
_IS_PLAIN_BACKWARD = getattr(torch.autograd, "_is_checkpoint_valid", None)
_SOFTMAX_BACKWARD = getattr(torch.ops.aten, "_softmax_backward_data", None)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """All of their elements as one vector."""
    return _FLATTEN(tensors) if _FLATTEN else torch.cat([tensor.reshape(-1) for tensor in tensors])


def gradients_of_mean(losses: Tensor, weights: tuple[Tensor, ...]) -> Sequence[Tensor]:
    """On a small network, the public function's checks and the node for the mean take a large part of the time."""
    if not _AUTOGRAD_ENGINE:
        return torch.autograd.grad(losses.mean(), weights)
    shares = torch.full_like(losses, 1 / losses.numel())
    return _AUTOGRAD_ENGINE.run_backward((losses,), (shares,), False, False, weights, False, accumulate_grad=False)


def adam_step(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, count: Tensor, lr: float, eps: float
) -> None:
    """The kernel behind `torch.optim.Adam(fused=True)`, without its bookkeeping."""
    settings = {
        "lr": lr,
        "beta1": 0.9,
        "beta2": 0.999,
        "weight_decay": 0.0,
        "eps": eps,
        "amsgrad": False,
        "maximize": False,
    }
    if _FUSED_ADAM:
        _FUSED_ADAM([weight], [gradient], [mean], [square], [], [count.add_(1)], **settings)
    else:
        from torch.optim.adam import adam

        adam([weight], [gradient], [mean], [square], [], [count], **settings)  # type: ignore[arg-type]


def softmax_backward(gradient: Tensor, probabilities: Tensor) -> Tensor:
    if _SOFTMAX_BACKWARD:
        return _SOFTMAX_BACKWARD(gradient, probabilities, -1, probabilities.dtype)
    return probabilities * (gradient - (gradient * probabilities).sum(-1, keepdim=True))


def is_plain_backward() -> bool:
    """Whether the pass under way is known to be `backward()`, which adds to `.grad` as `autograd.grad` does not."""
    return bool(_IS_PLAIN_BACKWARD and _IS_PLAIN_BACKWARD())


def version_of(tensor: Tensor) -> object:
    """Changes whenever the tensor is changed in place. If torch does not say, it is different every time."""
    return getattr(tensor, "_version", object())


def compiler_settings(**settings: Any) -> AbstractContextManager[Any]:
    """`torch.compile`'s, for this thread. Any that this torch lacks stays at its default."""
    from torch._dynamo import config

    return config.patch(**{name: value for name, value in settings.items() if hasattr(config, name)})


def release_process_groups(mesh: object) -> None:
    """A mesh keeps gloo's threads alive, and one that wakes while Python is shutting down aborts the process."""
    getattr(mesh, "_pg_registry", {}).clear()
    gc.collect()  # Sharded models hold the groups too.


def limit_of(time_limit_wrapper: Any) -> int | None:
    """The spec has the limit only for a registered environment."""
    spec = time_limit_wrapper.spec
    return getattr(time_limit_wrapper, "_max_episode_steps", spec and spec.max_episode_steps)


def swap_attention(model: Any, implementation: str) -> str:
    """Set a transformers model's attention function, and return the name of the one that it had."""
    if not (was := getattr(model.config, "_attn_implementation", None)):
        model.set_attn_implementation(implementation)
        return "eager"
    model.config._attn_implementation = implementation  # The public setter skips models that it does not know.
    return was
