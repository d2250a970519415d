"""TRPO (Schulman et al. 2015): maximise the mean of wA, subject to mean KL(old‖current) ≤ δ.

To second order the answer is the natural gradient F⁻¹g, scaled to the edge of the trust region. Conjugate
gradient finds it from products with the Fisher matrix F, and a line search checks the real KL and gain.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from classic.actors import Actor
from classic.algorithms.base import Algorithm, Metrics
from classic.algorithms.shared import state_critic, with_advantages
from classic.batch import Batch
from classic.config import TRPOConfig
from classic.core.advantages import whiten
from classic.core.policy import surrogate
from classic.core.value import value_loss
from classic.networks import flat_gradient, flatten_weights, frozen_copy
from classic.optimiser import Adam

BACKTRACK_FACTOR = 0.8


class TRPO(Algorithm[TRPOConfig]):
    def build(self) -> None:
        self.horizon = self.config.horizon
        self.actor = Actor(self.task, self.config.hidden).to(self.device)
        self.flat = flatten_weights(self.actor)
        self.critic = state_critic(self.task, self.config)
        self.optimiser = Adam(self.critic, max_grad_norm=self.config.max_grad_norm)
        self.set_policy(self.actor.body)

    def update(self, batch: Batch) -> Metrics:
        observations, actions, advantages, targets = with_advantages(batch, self.critic, self.config)
        metrics = self.improve_actor(observations, actions, whiten(advantages))
        for _ in range(self.config.critic_updates):
            critic_loss = value_loss(self.critic(observations).squeeze(1), targets).mean()
            self.optimiser.minimise(critic_loss, self.lr)
        return metrics | {"value_loss": critic_loss}

    def improve_actor(self, observations: Tensor, actions: Tensor, advantages: Tensor) -> Metrics:
        config, weights = self.config, list(self.actor.parameters())
        with torch.no_grad():
            old = frozen_copy(self.actor)(observations)
            old_logprobs = old.log_prob(actions)

        def loss_and_kl() -> tuple[Tensor, Tensor]:
            current = self.actor(observations)
            return surrogate(current.log_prob(actions) - old_logprobs, advantages).mean(), old.kl(current).mean()

        first_loss, kl = loss_and_kl()
        gradient = flat_gradient(first_loss, weights, retain_graph=True)
        kl_gradient = flat_gradient(kl, weights, create_graph=True)

        def fisher_times(vector: Tensor) -> Tensor:
            return flat_gradient(kl_gradient @ vector, weights, retain_graph=True) + config.cg_damping * vector

        direction = conjugate_gradient(fisher_times, -gradient, config.cg_iterations)
        full_step = direction * (2 * config.max_kl / (direction @ fisher_times(direction))).sqrt()

        start, metrics = self.flat.clone(), {"grad_norm": gradient.norm()}
        with torch.no_grad():
            for backtracks in range(config.backtracks):
                self.flat.copy_(start + BACKTRACK_FACTOR**backtracks * full_step)
                loss, kl = loss_and_kl()
                if loss < first_loss and kl <= config.max_kl:
                    return metrics | {"loss": loss, "kl": kl}
        self.flat.copy_(start)
        return metrics | {"loss": first_loss, "kl": 0.0}


def conjugate_gradient(matrix_times: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Solve M x = target for a positive definite M that is known only through its products."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = residual @ residual
    for _ in range(iterations):
        if error < 1e-12:
            break
        product = matrix_times(direction)
        length = error / (direction @ product)
        solution, residual = solution + length * direction, residual - length * product
        error, previous_error = residual @ residual, error
        direction = residual + error / previous_error * direction
    return solution
