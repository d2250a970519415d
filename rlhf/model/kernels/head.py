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
from rlhf.model.kernels import gpu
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
        """Without gradients. [N, H] → [N, V]. They are left in half precision if nothing is done to them."""
        projected = self.projection(hidden)
        return projected if self.scale == 1 and self.softcap is None else self.adjust_(projected.float())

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
        softmax = _Softmax(head, temperature)
        for words, projected in _chunks(hidden, matrix, bias, []):
            if (room := room - projected.nbytes) >= 0:
                ctx.kept.append(projected)
            column, inside = _within(projected, targets - words.start)
            chosen = torch.where(inside, projected.gather(1, column)[:, 0], chosen)
            normaliser = torch.logaddexp(normaliser, softmax.logsumexp(projected))
        ctx.save_for_backward(hidden, weight, bias, matrix, targets, normaliser)
        ctx.head, ctx.temperature = head, temperature
        return head.adjust_(chosen, temperature) - normaliser

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, matrix, targets, normaliser = ctx.saved_tensors
        softmax = _Softmax(ctx.head, ctx.temperature)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        in_place = ctx.needs_input_grad[1] and _is_accumulating(weight)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and not in_place else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, projected in _chunks(hidden, matrix, bias, ctx.kept):
            grad_logits = softmax.gradient_(projected, targets - words.start, normaliser, grad)
            grad_hidden += linear(grad_logits, matrix[words].T)
            if in_place:  # which spares a tensor as large as the weight
                weight.grad[words].add_(linear(grad_logits.T, hidden.T))
            elif grad_weight is not None:
                grad_weight[words] = linear(grad_logits.T, hidden.T)
            if grad_bias is not None:
                grad_bias[words] = grad_logits.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None, None, None


@dataclass
class _Softmax:
    """The arithmetic on one chunk's projection [N, width], in fp32."""

    head: Head
    temperature: float
    _scratch: Tensor | None = None

    def logsumexp(self, projected: Tensor) -> Tensor:
        if gpu.runs_on(projected.device):
            return gpu.logsumexp(projected, self.head.scale, self.head.softcap, self.temperature)
        logits = self._logits(projected)
        peak = logits.amax(1)
        return logits.sub_(peak[:, None]).exp_().sum(1).log_() + peak

    def gradient_(self, projected: Tensor, columns: Tensor, normaliser: Tensor, grad: Tensor) -> Tensor:
        """Overwrite the projection with its gradient. ∂ log p / ∂ logits = one-hot − softmax."""
        scale, cap, temperature = self.head.scale, self.head.softcap, self.temperature
        if gpu.runs_on(projected.device):
            return gpu.logprob_gradient_(projected, columns, normaliser, grad, scale, cap, temperature)
        logits, (column, inside) = self._logits(projected), _within(projected, columns)
        derivative = grad[:, None] * (-scale / temperature)
        if cap is not None:
            derivative = derivative * (1 - (logits * temperature / cap).square())
        probabilities = logits.sub_(normaliser[:, None]).exp_()
        return projected.copy_(probabilities.scatter_add_(1, column, -inside[:, None].float()).mul_(derivative))

    def _logits(self, projected: Tensor) -> Tensor:
        # All chunks share a buffer. glibc would put each new one on fresh pages, which cost more than the arithmetic.
        if self._scratch is None:
            self._scratch = projected.new_empty(projected.numel(), dtype=torch.float32)
        logits = self._scratch[: projected.numel()].view_as(projected).copy_(projected)
        return self.head.adjust_(logits, self.temperature)


def _within(projected: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest column that the chunk has [N, 1], and whether that is the one asked for [N]."""
    nearest = columns.clamp(0, projected.shape[1] - 1)
    return nearest[:, None], nearest == columns


def _is_accumulating(weight: Tensor) -> bool:
    """Whether this backward pass would end by adding to `weight.grad`, as `torch.autograd.grad` does not."""
    return weight.is_leaf and weight.grad is not None and is_plain_backward()


def kept_bytes(hidden: Tensor) -> int:
    return torch.cuda.get_device_properties(hidden.device).total_memory // 16 if hidden.is_cuda else 2**27


def chunk_width(hidden: Tensor) -> int:
    """Words a chunk: enough logits to fit a CPU's cache, or to keep a GPU busy."""
    return max(256, (2**20 if hidden.is_cpu else 2**27) // len(hidden) // 256 * 256)


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, kept: list[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Each slice of the vocabulary, with its projection."""
    width = chunk_width(hidden)
    for words in (slice(start, start + width) for start in range(0, len(weight), width)):
        if kept:
            yield words, kept.pop(0)
        else:
            yield words, linear(hidden, weight[words], None if bias is None else bias[words].to(weight.dtype))
