"""What is asked of a sampler, what it returns, and how a token is drawn."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlhf.group import Tokens


@dataclass(frozen=True)
class Request:
    """A prompt to complete. Its draws come from its own seed, whatever else is in the batch."""

    prompt: Tokens
    max_new_tokens: int
    seed: tuple[int, ...] = (0,)

    def uniforms(self, count: int) -> np.ndarray:
        """One number in [0, 1) for every token of every completion. → [count, max_new_tokens]."""
        return np.random.default_rng(self.seed).random((count, self.max_new_tokens), dtype=np.float32)

    @classmethod
    def within(
        cls, context_length: int, prompt: Tokens, max_new_tokens: int, seed: tuple[int, ...] = (0,)
    ) -> "Request":
        """With no more new tokens than the context has room for."""
        return cls(prompt, min(max_new_tokens, context_length - len(prompt)), seed)


@dataclass
class Completion:
    """Sampled tokens, the stop token included, with the sampler's log-prob of each."""

    tokens: Tokens = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False
    """Whether it ended with a stop token, and was not cut off."""


def sample(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, by inverting the distribution. [N, V], [N, draws] → twice [N, draws].

    Temperature 0 takes the likeliest token, and reports its log-prob at temperature 1.
    """
    scaled = logits if temperature in (0, 1) else logits / temperature
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True).expand_as(uniforms)
    else:
        cumulative = scaled.softmax(-1).cumsum_(-1)
        tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.shape[-1] - 1)
    return tokens, scaled.log_softmax(-1).gather(-1, tokens)
