"""GRPO (Shao et al. 2024), with Dr. GRPO, DAPO, GSPO and RLOO as settings."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from classic.core.kl import k3, kl_penalty
from classic.core.policy import clipped_surrogate, sampler_correction, sequence_log_ratio
from classic.core.weights import loss_weights
from rlhf.config import GRPOConfig
from rlhf.distributed.processes import Distributed
from rlhf.rewards.mix import mean
from rlhf.rollout.collector import Group, Sample, sampler_logprobs
from rlhf.training.engine import Outputs
from rlhf.training.online import OnlineJob, OnlineTrainer, combine_updates, largest_gap
from rlhf.training.trainer import Inputs
from rlhf.variants import Objective


def token_losses(
    objective: Objective,
    current: Tensor,
    old: Tensor,
    sampler: Tensor,
    reference: Tensor | None,
    advantages: Tensor,
    lengths: Tensor,
    policy_losses: Callable[[Tensor, Tensor, float, float], Tensor] = clipped_surrogate,
) -> Tensor:
    """Log-probs [N], and each completion's advantage and length [B] → [N]."""
    log_ratio = current - old
    if objective.sequence_ratio:
        log_ratio = sequence_log_ratio(log_ratio, lengths)
    advantages = advantages.repeat_interleave(lengths, output_size=len(current))
    losses = policy_losses(log_ratio, advantages, objective.clip_low, objective.clip_high)
    losses = losses * sampler_correction(old, sampler)
    if reference is not None:
        losses = losses + objective.kl_coef * kl_penalty(current, old, reference)
    return losses


@dataclass
class _Item:
    """A completion on its way through the passes."""

    sample: Sample
    advantage: float
    old: Tensor
    reference: Tensor | None = None


class GRPO(OnlineTrainer):
    config: GRPOConfig
    overridable = ("advantages", "policy_loss")

    def __init__(self, config: GRPOConfig, distributed: Distributed, inputs: Inputs) -> None:
        super().__init__(config, OnlineJob.load(config, distributed, inputs))
        self.objective = config.objective
        self.setup |= asdict(self.objective)

    def rollout(self) -> list[Group]:
        groups = super().rollout()
        if self.objective.dynamic_sampling:
            for _ in range(self.config.sampling_rounds - 1):
                if sum(map(_has_signal, groups)) < self.config.prompts_per_step:
                    groups += super().rollout()
        return groups

    def update(self, groups: list[Group]) -> dict[str, Any]:
        objective = self.objective
        metrics: dict[str, Any] = {"groups_with_signal": mean(map(_has_signal, groups))}
        if not objective.kl_coef:  # the loss has no need of the reference, so one sample a group will do
            metrics["kl"] = self.measure_kl([group[0] for group in groups], self.config.temperature)
        if objective.dynamic_sampling:
            groups = list(filter(_has_signal, groups))[: self.config.prompts_per_step]

        items = self.with_advantages(groups)
        updates = [
            self.train_on([items[index] for index in indices], is_first=number == 0)
            for number, indices in enumerate(self.minibatches(len(items)))
        ]
        return combine_updates(updates) | metrics

    def with_advantages(self, groups: list[Group]) -> list[_Item]:
        totals = [math.nan if each.score.total is None else each.score.total for group in groups for each in group]
        advantages = self.overrides.group_advantages(
            torch.tensor(totals, dtype=torch.float64).view(-1, self.config.group_size),
            divide_by_std=self.objective.divide_by_std,
            leave_one_out=self.objective.leave_one_out,
        )
        return [
            _Item(sample, advantage, old=sampler_logprobs([sample]))
            for group, row in zip(groups, advantages.tolist(), strict=True)
            for sample, advantage in zip(group, row, strict=True)
            if sample.reply.finished or not self.objective.ignore_unfinished
        ]

    def train_on(self, items: list[_Item], *, is_first: bool) -> dict[str, float]:
        """One update. The weights are fixed first, so what is skipped or split afterwards changes nothing."""
        objective, temperature, device = self.objective, self.config.temperature, self.network.device
        all_lengths = torch.tensor([len(item.sample.reply.tokens) for item in items])
        # Only our own loss, with no KL penalty, is known to be 0 where the advantage is.
        needs_all = objective.kl_coef or self.overrides.policy_loss
        useful = [index for index, item in enumerate(items) if item.advantage or needs_all]
        weights = loss_weights(all_lengths, objective.loss_average, self.config.max_new_tokens)[useful]
        items, lengths = [items[index] for index in useful], all_lengths[useful].long()
        samples = [item.sample for item in items]
        if objective.kl_coef and items and items[0].reference is None:
            references = self.reference_logprobs(samples, temperature).split(lengths.tolist())
            for item, reference in zip(items, references, strict=True):
                item.reference = reference

        def work(batch: slice) -> Outputs:
            members, sizes = items[batch], lengths[batch].to(device)
            current = self.network.logprobs([sample.continuation for sample in samples[batch]], temperature)
            sampler = sampler_logprobs(samples[batch]).to(device)
            old = current.detach() if is_first else _joined([item.old for item in members], device)
            reference = _joined([item.reference for item in members], device) if objective.kl_coef else None
            advantages = torch.tensor([item.advantage for item in members], device=device)
            losses = token_losses(
                objective, current, old, sampler, reference, advantages, sizes, self.overrides.policy_losses
            )
            return {"loss": losses * weights[batch].to(device).repeat_interleave(sizes), "current": current}

        measures = self.engine.run([[sample.continuation] for sample in samples], work)
        current, kl, kl_loss = measures["current"], 0.0, 0.0
        if is_first:  # these are the policy's own log-probs from before it moved, which beat the sampler's
            for item, old in zip(items, current.split(lengths.tolist()), strict=True):
                item.old = old
        if objective.kl_coef and items:
            old, reference = (
                _joined([getattr(item, name) for item in items], current.device) for name in ("old", "reference")
            )
            kl = k3(current, reference).mean().item()
            penalties = objective.kl_coef * kl_penalty(current, old, reference)
            kl_loss = (penalties * weights.repeat_interleave(lengths)).sum().item()
        gap = largest_gap(current, sampler_logprobs(samples))
        losses = {"loss": measures["loss"].sum().item()} | ({"kl_loss": kl_loss} if objective.kl_coef else {})
        return losses | {"kl": kl, "grad_norm": self.descend(), "sampler_gap": gap}


def _joined(parts: list[Any], device: torch.device) -> Tensor:
    return torch.cat(parts).to(device)


def _has_signal(group: Group) -> bool:
    return len({sample.score.total for sample in group} - {None}) > 1
