"""Estimates of KL(p‖q) from the log-probs of samples drawn from p (Schulman 2020), with ρ = q / p.

PPO's trust region is KL(old‖current). RLHF's anchor is KL(current‖reference). Tensors are [...].
"""

from dataclasses import dataclass

from torch import Tensor

from classic.core.policy import bounded


def k1(log_p: Tensor, log_q: Tensor) -> Tensor:
    """−log ρ. Unbiased, but its expected gradient is zero, so it belongs in rewards, not in losses."""
    return log_p - log_q


def k2(log_p: Tensor, log_q: Tensor) -> Tensor:
    """½ (log ρ)². Biased as a value; as a loss it has the gradient of KL(p‖q)."""
    return 0.5 * (log_q - log_p).square()


def k3(log_p: Tensor, log_q: Tensor) -> Tensor:
    """ρ − 1 − log ρ. Unbiased and never negative."""
    log_ratio = bounded(log_q - log_p)
    return log_ratio.expm1() - log_ratio


def kl_penalty(current: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """k3 times current / old: a loss with the value and the gradient of KL(current‖reference).

    Plain k3 has the right value but the gradient of KL(reference‖current).
    """
    return bounded(current - old).exp() * k3(current, reference)


@dataclass
class KLController:
    """The penalty's weight β: fixed, or steered so that KL nears a target (Ziegler et al. 2019)."""

    coef: float
    target: float | None = None
    gain: float = 0.1

    def update(self, kl: float) -> None:
        """β ← β (1 + gain × clip(KL / target − 1, −0.2, 0.2))."""
        if self.target is not None:
            self.coef *= 1 + self.gain * min(max(kl / self.target - 1, -0.2), 0.2)

    def state_dict(self) -> dict[str, float]:
        return {"coef": self.coef}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.coef = state["coef"]
