"""Log-probs from hidden states, holding no more than a fixed amount of the [N, V] logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from classic.runtime.kernels.matmul import linear
from classic.runtime.kernels.private import is_plain_backward
from rlhf.model.kernels.precision import compute_dtype, rounded_copy


@dataclass(frozen=True)
class Head:
    """A model's output layer, with what its family does to the logits afterwards."""

    projection: nn.Linear
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        config = model.config.get_text_config()
        cohere = getattr(config, "logit_scale", None) or 1.0
        granite = getattr(config, "logits_scaling", None) or 1.0
        gemma = getattr(config, "final_logit_softcapping", None)
        return cls(model.get_output_embeddings(), cohere / granite, gemma)

    def logits(self, hidden: Tensor) -> Tensor:
        """Without gradients. [N, H] → [N, V] in fp32."""
        return self.adjust_(self.projection(hidden).float())

    def adjust_(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if temperature == 1 else logits.div_(temperature)

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """log softmax(logits / temperature) at `targets`. [N, H], [N] → [N]."""
        operands = [hidden.to(compute_dtype(hidden)), self.projection.weight, self.projection.bias]
        matrix = rounded_copy(self.projection.weight, compute_dtype(hidden))
        if not torch.is_grad_enabled():  # or trainable weights would still seem to need a gradient
            operands = [None if each is None else each.detach() for each in operands]
        return _ChunkedLogprobs.apply(*operands, matrix, targets, self, temperature)

    def entropy(self, hidden: Tensor, temperature: float) -> Tensor:
        """[N, H] → [N]. The logits of a few tokens at a time are held, and recomputed for the backward pass."""

        def of_chunk(chunk: Tensor) -> Tensor:
            logits = self.projection(chunk).float() * self.scale
            return entropy_of(
                (logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap) / temperature
            )

        return torch.cat([checkpoint(of_chunk, chunk, use_reentrant=False) for chunk in hidden.split(256)])


def entropy_of(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


class _ChunkedLogprobs(torch.autograd.Function):
    """Works through the vocabulary a slice at a time. The backward pass recomputes those that were not kept.

    `matrix` is the weight in the dtype of `hidden`. Its gradient goes straight to `weight`, a slice at a time.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        matrix: Tensor,
        targets: Tensor,
        head: Head,
        temperature: float,
    ) -> Tensor:
        chosen = torch.zeros_like(targets, dtype=torch.float32)
        normaliser = torch.full_like(chosen, -torch.inf)
        ctx.kept, room = [], kept_bytes(hidden) if any(ctx.needs_input_grad) else 0
        for _, projected, logits, column, inside in _chunks(hidden, matrix, bias, targets, []):
            if (room := room - projected.nbytes) >= 0:
                ctx.kept.append(projected)
            head.adjust_(logits, temperature)
            chosen = torch.where(inside, logits.gather(1, column)[:, 0], chosen)
            peak = logits.amax(1)
            normaliser = torch.logaddexp(normaliser, logits.sub_(peak[:, None]).exp_().sum(1).log_() + peak)
        ctx.save_for_backward(hidden, weight, bias, matrix, targets, normaliser)
        ctx.head, ctx.temperature = head, temperature
        return chosen - normaliser

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, matrix, targets, normaliser = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        in_place = ctx.needs_input_grad[1] and _is_accumulating(weight)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and not in_place else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        factor = grad[:, None] * (-head.scale / temperature)
        for words, projected, logits, column, inside in _chunks(hidden, matrix, bias, targets, ctx.kept):
            head.adjust_(logits, temperature)
            derivative = (
                factor if head.softcap is None else factor * (1 - (logits * temperature / head.softcap).square())
            )
            # ∂ log p / ∂ logits = one-hot − softmax
            probabilities = logits.sub_(normaliser[:, None]).exp_()
            grad_logits = probabilities.scatter_add_(1, column, -inside[:, None].float()).mul_(derivative)
            grad_logits = projected.copy_(grad_logits)
            grad_hidden += linear(grad_logits, matrix[words].T)
            if in_place:  # which spares a tensor as large as the weight
                weight.grad[words].add_(linear(grad_logits.T, hidden.T))
            elif grad_weight is not None:
                grad_weight[words] = linear(grad_logits.T, hidden.T)
            if grad_bias is not None:
                grad_bias[words] = grad_logits.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None, None, None


def _is_accumulating(weight: Tensor) -> bool:
    """Whether this backward pass would end by adding to `weight.grad`, as `torch.autograd.grad` does not."""
    return weight.is_leaf and weight.grad is not None and is_plain_backward()


def kept_bytes(hidden: Tensor) -> int:
    return torch.cuda.get_device_properties(hidden.device).total_memory // 16 if hidden.is_cuda else 2**27


def chunk_width(hidden: Tensor) -> int:
    """Words a chunk: enough logits to fit a CPU's cache, or to keep a GPU busy."""
    return max(256, (2**20 if hidden.is_cpu else 2**27) // len(hidden) // 256 * 256)


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, kept: list[Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """Each slice of the vocabulary, its projection, that in fp32, each target's column, and whether it lies there."""
    width = min(chunk_width(hidden), len(weight))
    # One buffer serves them all. glibc would put each new one on fresh pages, which cost more than the arithmetic.
    scratch = hidden.new_empty(len(hidden) * width, dtype=torch.float32)
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        if kept:
            projected = kept.pop(0)
        else:
            projected = linear(hidden, weight[words], None if bias is None else bias[words].to(weight.dtype))
        column = (targets - start).clamp(0, projected.shape[1] - 1)
        logits = scratch[: projected.numel()].view_as(projected).copy_(projected)
        yield words, projected, logits, column[:, None], column == targets - start
