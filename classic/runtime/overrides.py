"""Your own advantage or loss in the place of a core's. The same function serves CartPole and a language model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from classic.core.advantages import group_advantages
from classic.core.policy import clipped_surrogate
from classic.runtime.errors import UserError
from classic.runtime.hooks import Extras, call_with, extra_parameters
from classic.runtime.logging.terminal import name_of

Advantages = Callable[[Tensor], Tensor]
"""Rewards [P, G] → advantages [P, G]. A member with no reward is NaN, and gets 0 whatever is returned for it."""
PolicyLoss = Callable[..., Tensor]
"""log(current / old) and the advantage of each action or token, twice [N] → the loss of each, [N].

It may also name `logprobs`, `old_logprobs`, `reference_logprobs`, `entropy` and `lengths` as parameters.
"""


@dataclass(frozen=True)
class Overrides:
    advantages: Advantages | None = None
    policy_loss: PolicyLoss | None = None

    def checked(self, algorithm: str, accepted: Collection[str]) -> dict[str, str]:
        """The functions' names, which a run records so that it cannot be resumed with others."""
        for name, function in vars(self).items():
            if function and name not in accepted:
                raise UserError(
                    f"{algorithm} takes no `{name}=`. grpo takes `advantages` and `policy_loss`, and ppo the latter."
                )
        return {name: _signature(getattr(self, name)) for name in accepted}

    def group_advantages(self, rewards: Tensor, **built_in: bool) -> Tensor:
        if not self.advantages:
            return group_advantages(rewards, **built_in)
        advantages = _shaped_like(rewards, self.advantages(rewards.clone()), "advantages").masked_fill(
            rewards.isnan(), 0
        )
        if not advantages.isfinite().all():
            raise UserError(
                "`advantages` returned a value that is not finite. A group's rewards may all be equal, and a "
                "member with no reward is NaN: use `nanmean` and the like."
            )
        return advantages.to(rewards.dtype)

    def asks_for(self, extra: str) -> bool:
        return bool(self.policy_loss) and extra in extra_parameters(self.policy_loss, 2)

    def policy_losses(
        self, log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, extras: Extras
    ) -> Tensor:
        if not self.policy_loss:
            return clipped_surrogate(log_ratio, advantages, clip_low, clip_high)
        losses = _shaped_like(log_ratio, call_with(self.policy_loss, (log_ratio, advantages), extras), "policy_loss")
        if not losses.requires_grad:
            raise UserError("`policy_loss` returned a value with no gradient, so the policy would not learn.")
        return losses


def _shaped_like(given: Tensor, result: Any, name: str) -> Tensor:
    if not torch.is_tensor(result) or result.shape != given.shape:
        found = f"shape {list(result.shape)}" if torch.is_tensor(result) else f"a {type(result).__name__}"
        raise UserError(
            f"`{name}` returned {found}. It should return a tensor of shape {list(given.shape)}, unreduced."
        )
    return result


def _signature(function: Callable[..., Any] | None) -> str:
    """Its name, with any numbers that a functools.partial has fixed."""
    fixed = [*enumerate(getattr(function, "args", ())), *getattr(function, "keywords", {}).items()]
    numbers = (f" {name}={value}" for name, value in fixed if isinstance(value, int | float))
    return name_of(function) + "".join(numbers) if function else "built in"
