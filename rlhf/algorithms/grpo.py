"""GRPO (Shao et al. 2024), with Dr. GRPO, DAPO, GSPO and RLOO as settings."""

import math
from dataclasses import asdict
from statistics import fmean

import torch

from classic.core.kl import k3, kl_penalty
from classic.core.policy import sampler_correction, sequence_log_ratio
from classic.core.weights import loss_weights
from classic.runtime.run.trainer import Outcome
from rlhf.config import GRPOConfig
from rlhf.distributed.processes import Distributed
from rlhf.training import Batch, Loss, OnlineTrainer
from rlhf.training.trainer import Inputs
from rlhf.types import Group


class GRPO(OnlineTrainer):
    config: GRPOConfig
    overridable = ("advantages", "policy_loss")

    def __init__(self, config: GRPOConfig, distributed: Distributed, inputs: Inputs) -> None:
        super().__init__(config, distributed, inputs)
        self.objective = config.objective
        self.setup |= asdict(self.objective)

    def train_step(self) -> Outcome:
        groups = self.sample_groups()
        batch = self.with_advantages(groups)
        minibatches = [self.with_weights_and_reference(each) for each in batch.split(self.config.minibatches)]
        metrics = {"groups_with_signal": fmean(map(has_signal, groups))}
        if not self.objective.kl_coef:  # The loss has no KL term, so log the KL from one sample per group.
            metrics["kl"] = self.measure_kl([group[0] for group in groups], self.config.temperature)

        updates: list[dict[str, float]] = []
        for minibatch in self.in_passes(minibatches):
            if updates:  # After the first update, a minibatch with no old log-probs yet uses the sampler's.
                minibatch.per_token.setdefault("old_logprobs", minibatch["sampler_logprobs"])
            loss, outputs = self.engine.forward_backward(minibatch, self.loss)
            grad_norm = self.engine.step()
            minibatch.per_token.setdefault("old_logprobs", outputs["logprobs"])
            updates.append({"loss": loss, "grad_norm": grad_norm, **self.metrics_of(minibatch, outputs)})
        return self.finish_step(groups, updates, metrics)

    def loss(self, batch: Batch) -> Loss:
        """−min(ρ A, clip(ρ) A) + β KL for each token, where ρ is the ratio of its new probability to its old."""
        objective = self.objective
        logprobs = self.network.logprobs(batch.sequences, self.config.temperature)
        old = batch.per_token.get("old_logprobs", logprobs.detach())
        log_ratio = logprobs - old
        if objective.sequence_ratio:
            log_ratio = sequence_log_ratio(log_ratio, batch.lengths)
        advantages, weights = (batch.repeated_per_token(batch[name]) for name in ("advantages", "weights"))

        extras = self.loss_extras(batch, logprobs, old)
        losses = self.overrides.policy_losses(log_ratio, advantages, objective.clip_low, objective.clip_high, extras)
        losses = losses * sampler_correction(old, batch["sampler_logprobs"])
        if not objective.kl_coef:
            return losses * weights, {"logprobs": logprobs}
        penalties = objective.kl_coef * kl_penalty(logprobs, old, batch["reference_logprobs"])
        return (losses + penalties) * weights, {"logprobs": logprobs, "kl_loss": penalties * weights}

    def sample_groups(self) -> list[Group]:
        """DAPO's dynamic sampling adds rollouts until enough groups have rewards that differ."""
        groups = self.rollout()
        for _ in range(self.config.sampling_rounds - 1 if self.objective.dynamic_sampling else 0):
            if sum(map(has_signal, groups)) < self.config.prompts_per_step:
                groups += self.rollout()
        return groups

    def with_advantages(self, groups: list[Group]) -> Batch:
        """A trajectory's advantage is its reward less its group's mean, over the group's standard deviation."""
        objective = self.objective
        if objective.dynamic_sampling:
            groups = list(filter(has_signal, groups))[: self.config.prompts_per_step]
        trajectories = [trajectory for group in groups for trajectory in group]
        rewards = [math.nan if each.reward is None else each.reward for each in trajectories]
        advantages = self.overrides.group_advantages(
            torch.tensor(rewards, dtype=torch.float64).view(-1, self.config.group_size),
            divide_by_std=objective.divide_by_std,
            leave_one_out=objective.leave_one_out,
        )
        batch = Batch.of(trajectories, advantages=advantages.flatten().float())
        return batch.select(batch["finished"]) if objective.ignore_unfinished else batch

    def with_weights_and_reference(self, batch: Batch) -> Batch:
        """Add per-row loss weights, and reference log-probs if they are needed.

        The weights are computed first, so skipping rows or splitting into micro-batches cannot change them.
        """
        objective = self.objective
        batch.per_row["weights"] = loss_weights(batch.lengths, objective.loss_average, self.config.max_new_tokens)
        if not (objective.kl_coef or self.overrides.policy_loss):  # Then the loss is 0 wherever the advantage is.
            batch = batch.select(batch["advantages"] != 0)
        if objective.kl_coef or self.overrides.asks_for("reference_logprobs"):
            batch.per_token["reference_logprobs"] = self.reference_logprobs(batch, self.config.temperature)
        return batch

    def metrics_of(self, batch: Batch, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        metrics = {"sampler_gap": self.sampler_gap(batch, outputs["logprobs"])}
        if self.objective.kl_coef:
            kl = k3(outputs["logprobs"], batch["reference_logprobs"]).mean().item() if len(batch) else 0.0
            metrics |= {"kl": kl, "kl_loss": outputs["kl_loss"].sum().item()}
        return metrics


def has_signal(group: Group) -> bool:
    return len({trajectory.reward for trajectory in group} - {None}) > 1
