"""What is asked of a sampler, what it returns, and how a token is drawn."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlhf.model.kernels import gpu
from rlhf.types import Completion, Tokens

_BLOCK = 128


@dataclass(frozen=True)
class Request:
    """A prompt to complete. Its draws come from its own seed, whatever else is in the batch."""

    prompt: Tokens
    max_new_tokens: int
    seed: tuple[int, ...] = (0,)
    may_continue: bool = False
    """Whether its completions keep their keys and values when they end, until they are extended or released."""
    skipped_draws: int = 0
    """Where it stands for one member of a group, how many of the seed's draws belong to the members before."""

    def uniforms(self, count: int) -> np.ndarray:
        """One number in [0, 1) for every token of every completion. → [count, max_new_tokens]."""
        draws = np.random.default_rng(self.seed).random(self.skipped_draws + count * self.max_new_tokens, np.float32)
        return draws[self.skipped_draws :].reshape(count, self.max_new_tokens)

    @classmethod
    def within(
        cls, context_length: int, prompt: Tokens, max_new_tokens: int, seed: tuple[int, ...] = (0,)
    ) -> "Request":
        """With no more new tokens than the context has room for."""
        return cls(prompt, min(max_new_tokens, context_length - len(prompt)), seed)


class Session(Protocol):
    """A sampler that is open. It takes new requests while it works on earlier ones."""

    @property
    def has_work(self) -> bool: ...

    @property
    def busy(self) -> int:
        """How many completions are being decoded."""

    def submit(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """A group of completions for each request. They are empty at first, and `step` fills them in."""

    def extend(self, completion: Completion, request: Request) -> Completion:
        """The next turn after one that has ended. The request's prompt is that one's, its tokens, and some more."""

    def release(self, completion: Completion) -> None:
        """No turn will follow this one."""

    def step(self) -> list[Completion]:
        """Decode for a little while. Returns the completions that have ended and may continue."""


class Sampler(ABC):
    """Where completions come from. It is opened once per rollout, with the weights as they are then."""

    @abstractmethod
    def open(
        self, group_size: int, temperature: float, stops: Collection[int], max_rows: int | None = None
    ) -> AbstractContextManager[Session]:
        """At most `max_rows` completions are decoded at a time."""

    def generate(
        self,
        requests: Sequence[Request],
        group_size: int,
        temperature: float,
        stops: Collection[int],
        max_rows: int | None = None,
    ) -> list[list[Completion]]:
        """Open, complete all of the requests, and close."""
        if not requests:
            return []
        with self.open(group_size, temperature, stops, max_rows) as session:
            groups = session.submit(requests)
            while session.has_work:
                session.step()
        return groups


def sample(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, by inverting the distribution. [N, V], [N, draws] → twice [N, draws].

    Temperature 0 takes the likeliest token, and reports its log-prob at temperature 1.
    """
    if temperature and gpu.runs_on(logits.device):
        return gpu.draw(logits.contiguous(), uniforms, temperature)
    logits = logits.float()
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    if temperature == 0:
        tokens = _likeliest(_in_blocks(probabilities)).expand_as(uniforms)
    else:
        tokens = _invert(_in_blocks(probabilities), uniforms)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)  # Only logits that are not finite lead past the end.
    # A GPU's parallel sums can round their way to a token whose probability has underflowed.
    return tokens, probabilities.gather(-1, tokens).clamp_(min=torch.finfo(torch.float32).tiny).log_()


def _in_blocks(probabilities: Tensor) -> Tensor:
    """A search of the whole vocabulary goes one token at a time, so a block is chosen first. → [N, blocks, block]."""
    filler = -probabilities.shape[1] % _BLOCK
    return (functional.pad(probabilities, (0, filler)) if filler else probabilities).unflatten(1, (-1, _BLOCK))


def _select(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks.gather(1, chosen[..., None].expand(-1, -1, _BLOCK))


def _likeliest(blocks: Tensor) -> Tensor:
    block = blocks.amax(-1).argmax(-1, keepdim=True)
    return block * _BLOCK + _select(blocks, block).argmax(-1)


def _invert(blocks: Tensor, uniforms: Tensor) -> Tensor:
    ends = blocks.sum(-1).cumsum(-1)
    targets = uniforms * ends[:, -1:]
    block = torch.searchsorted(ends, targets, right=True).clamp_(max=ends.shape[1] - 1)
    remainders = targets - functional.pad(ends, (1, 0)).gather(1, block)
    within = _select(blocks, block).cumsum(-1)
    # The two sums of a block round differently, which must not lead past its last possible token.
    remainders = torch.minimum(remainders[..., None], within[..., -1:] * (1 - 2**-23))
    return block * _BLOCK + torch.searchsorted(within, remainders, right=True)[..., 0]
