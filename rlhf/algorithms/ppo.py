"""PPO for RLHF (Ziegler et al. 2019): the score at the last token, −β log(π / reference) at every token, GAE."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from classic.core.advantages import gae, whiten
from classic.core.kl import KLController, k1, k3
from classic.core.policy import sampler_correction
from classic.core.value import clipped_value_loss
from classic.core.weights import loss_weights
from classic.runtime.logging.terminal import say
from rlhf.config import PPOConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.critic import SeparateCritic, SharedCritic
from rlhf.model.scorer import Scorer
from rlhf.rewards.mix import mean
from rlhf.rewards.model import ModelReward
from rlhf.rollout.collector import Group, Sample, sampler_logprobs
from rlhf.training.engine import Outputs, added
from rlhf.training.online import OnlineJob, OnlineTrainer, combine_updates, largest_gap
from rlhf.training.trainer import Inputs, pretrained_model
from rlhf.types import Continuation

_MOST_REPLIES = 0.75


def token_advantages(config: PPOConfig, scores: Tensor, penalties: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
    """Each completion's score and length [B], and each token's KL penalty and value [N] → [N]."""
    last = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, lengths.cumsum(0) - 1, True)
    rewards = (-penalties).index_put((last,), scores, accumulate=True)
    # A reply that is cut off has been given its score, so it ends as one that stops does.
    return gae(rewards, values, values.roll(-1), last, last, config.gamma, config.gae_lambda)


class PPO(OnlineTrainer):
    config: PPOConfig
    overridable = ("policy_loss",)

    def __init__(self, config: PPOConfig, distributed: Distributed, inputs: Inputs) -> None:
        job = OnlineJob.load(config, distributed, inputs)
        self.critic, origin = _make_critic(config, job, inputs)
        super().__init__(config, job, self.critic.trained)
        self.controller = KLController(config.kl_coef, config.kl_target)
        self.setup["critic"] = origin
        self.unfinished_penalty = config.unfinished_penalty

    def update(self, groups: list[Group]) -> dict[str, Any]:
        config = self.config
        samples = [sample for group in groups for sample in group if sample.score.total is not None]
        if not samples:
            return {"loss": 0.0, "grad_norm": 0.0, "kl": None, "sampler_gap": 0.0}
        lengths = torch.tensor([len(sample.reply.tokens) for sample in samples])
        cut_off = self.penalties_for_cut_off(samples)
        scores = [(each.score.total or 0.0) - penalty for each, penalty in zip(samples, cut_off, strict=True)]
        # The sampler rounds differently, so its log-probs would put noise into the ratio and the KL penalty.
        old, values = self.per_token(samples, self.logprobs_and_values).T
        reference = self.reference_logprobs(samples, config.temperature)
        penalties = self.controller.coef * k1(old, reference)
        advantages = token_advantages(config, torch.tensor(scores), penalties, values, lengths)
        corrections = sampler_correction(old, sampler_logprobs(samples))
        columns = [old, corrections, values, whiten(advantages), advantages + values]
        by_sample = torch.stack(columns, 1).split(lengths.tolist())

        updates = [
            self.train_on([samples[index] for index in indices], [by_sample[index] for index in indices])
            for indices in self.minibatches(len(samples))
        ]
        metrics = {"kl": k3(old, reference).mean().item(), "kl_coef": self.controller.coef}
        metrics |= {"kl_penalty": penalties.sum().item() / len(samples), "unfinished_penalty": fmean(cut_off)}
        self.controller.update(metrics["kl"])
        return combine_updates(updates) | metrics | {"value_loss": mean(each["value_loss"] for each in updates)}

    def penalties_for_cut_off(self, samples: Sequence[Sample]) -> list[float]:
        """If few replies end by themselves, they may not be meant to, and a penalty would become the whole task."""
        if self.unfinished_penalty is None:
            finished = fmean(each.reply.finished for each in samples)
            self.unfinished_penalty = float(finished > _MOST_REPLIES)
            say(f"{finished:.0%} of the first replies finish, so --unfinished-penalty is {self.unfinished_penalty:g}.")
        return [self.unfinished_penalty * (not each.reply.finished) for each in samples]

    def logprobs_and_values(self, texts: Sequence[Continuation]) -> Tensor:
        """→ [N, 2]."""
        critic, temperature = self.critic, self.config.temperature
        if isinstance(critic, SharedCritic):
            return torch.stack(critic.logprobs_and_values(texts, temperature), 1)
        return torch.stack([self.network.logprobs(texts, temperature), critic.values(texts)], 1)

    def train_on(self, samples: Sequence[Sample], by_sample: Sequence[Tensor]) -> dict[str, Any]:
        """One update. `by_sample` has old log-probs, sampler corrections, old values, advantages and returns."""
        config, texts = self.config, [sample.continuation for sample in samples]
        weight = loss_weights(torch.tensor([len(each) for each in by_sample]), "token")[0].item()

        def known(batch: slice) -> Tensor:
            return torch.cat([*by_sample[batch]]).to(self.network.device).T

        def for_policy(batch: slice, current: Tensor) -> Outputs:
            old, corrections, _, advantages, _ = known(batch)
            losses = self.overrides.policy_losses(current - old, advantages, config.clip, config.clip)
            return {"loss": weight * corrections * losses, "current": current}

        def for_critic(batch: slice, values: Tensor) -> Outputs:
            _, _, old_values, _, returns = known(batch)
            loss = weight * clipped_value_loss(values, old_values, returns, config.value_clip)
            return {"loss": config.value_coef * loss, "value_loss": loss}

        def for_both(batch: slice, current: Tensor, values: Tensor) -> Outputs:
            return added(for_policy(batch, current), for_critic(batch, values))

        critic, units = self.critic, [[text] for text in texts]
        if isinstance(critic, SharedCritic):
            measures = self.engine.run(
                units, lambda batch: for_both(batch, *critic.logprobs_and_values(texts[batch], config.temperature))
            )
        else:
            measures = self.engine.run(
                units,
                lambda batch: for_policy(batch, self.network.logprobs(texts[batch], config.temperature)),
                lambda batch: for_critic(batch, critic.values(texts[batch])),
            )
        metrics = {name: measures[name].sum().item() for name in ("loss", "value_loss")}
        gap = largest_gap(measures["current"], sampler_logprobs(samples))
        return metrics | {"grad_norm": self.descend(), "sampler_gap": gap}

    def state_dict(self) -> dict[str, Any]:
        own = {"controller": self.controller.state_dict(), "unfinished_penalty": self.unfinished_penalty}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.controller.load_state_dict(state["controller"])
        self.unfinished_penalty = state.get("unfinished_penalty", self.unfinished_penalty)


def _make_critic(config: PPOConfig, job: OnlineJob, inputs: Inputs) -> tuple[SharedCritic | SeparateCritic, str]:
    """A reward model that reads the policy's tokens already knows what a reply is worth, so it makes a good start."""
    policy, distributed = job.policy, job.distributed
    kindred = [
        reward
        for reward, _ in job.rewards.parts.values()
        if isinstance(reward, ModelReward) and reward.label is None and reward.reads_tokens_of(policy)
    ]
    if config.critic == "shared" or (config.critic == "auto" and not kindred):
        return SharedCritic(policy.network, distributed), "a head on the policy"
    pretrained = kindred[0].pretrained if kindred else pretrained_model(config, inputs)
    scorer = Scorer.trainable(
        pretrained, kindred[0].chat_format if kindred else policy.chat_format, config, distributed
    )
    return SeparateCritic(scorer), f"a copy of the {'reward model' if kindred else 'policy'}"
