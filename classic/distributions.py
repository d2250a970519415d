"""Action distributions, without the checks and broadcasting that make `torch.distributions` slow."""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def normal_like(like: Tensor, generator: Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, device=like.device)


class Categorical:
    """Over indices, from logits [N, A]."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def log_prob(self, actions: Tensor) -> Tensor:
        return -functional.cross_entropy(self.logits, actions, reduction="none")

    def entropy(self) -> Tensor:
        logprobs = self.logits.log_softmax(-1)
        return -(logprobs.exp() * logprobs).sum(-1)

    def kl(self, other: "Categorical") -> Tensor:
        logprobs = self.logits.log_softmax(-1)
        return (logprobs.exp() * (logprobs - other.logits.log_softmax(-1))).sum(-1)


class Gaussian:
    """Over vectors with independent parts, from means [N, A]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std, self.std = mean, log_std, log_std.exp()

    def log_prob(self, actions: Tensor) -> Tensor:
        return _normal_log_density((actions - self.mean) / self.std, self.log_std).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_2PI)).sum(-1).expand(len(self.mean))

    def kl(self, other: "Gaussian") -> Tensor:
        spread = (self.std.square() + (self.mean - other.mean).square()) / other.std.square()
        return (other.log_std - self.log_std + 0.5 * (spread - 1)).sum(-1)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(μ + σ ε) and its log-prob. [N, A] → [N, A], [N]."""
    unsquashed = torch.addcmul(mean, log_std.exp(), noise)
    # The slope of tanh is 4 / (eᵘ + e⁻ᵘ)², a form that stays exact where tanh rounds to 1.
    log_sum = torch.logaddexp(unsquashed, -unsquashed)
    return unsquashed.tanh(), _normal_log_density(noise, log_std + math.log(4)).add_(log_sum, alpha=2).sum(-1)


def _normal_log_density(standardised: Tensor, log_std: Tensor) -> Tensor:
    return torch.addcmul(-_HALF_LOG_2PI - log_std, standardised, standardised, value=-0.5)
