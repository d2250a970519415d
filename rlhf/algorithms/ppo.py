"""PPO for RLHF (Ziegler et al. 2019): the score at the last token, −β log(π / reference) at every token, GAE."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from classic.core.advantages import gae, whiten
from classic.core.kl import KLController, k1, k3
from classic.core.policy import clipped_surrogate
from classic.core.value import clipped_value_loss
from classic.core.weights import loss_weights
from rlhf.algorithms.base import Inputs
from rlhf.algorithms.online import OnlineJob, OnlineTrainer, combine_updates
from rlhf.config import PPOConfig
from rlhf.learner import Cluster
from rlhf.model.critic import SeparateCritic, SharedCritic
from rlhf.model.scorer import Scorer
from rlhf.rewards.mix import mean
from rlhf.rewards.model import ModelReward
from rlhf.rollout.collector import Group, Sample


def token_advantages(config: PPOConfig, scores: Tensor, penalties: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
    """Each completion's score and length [B], and each token's KL penalty and value [N] → [N]."""
    last = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, lengths.cumsum(0) - 1, True)
    rewards = (-penalties).index_put((last,), scores, accumulate=True)
    # A reply that is cut off has been given its score, so it ends as one that stops does.
    return gae(rewards, values, values.roll(-1), last, last, config.gamma, config.gae_lambda)


class PPO(OnlineTrainer):
    config: PPOConfig

    def __init__(self, config: PPOConfig, cluster: Cluster, inputs: Inputs) -> None:
        job = OnlineJob.load(config, cluster, inputs)
        self.critic, origin = _make_critic(config, job, inputs)
        super().__init__(config, job, self.critic.module)
        if isinstance(self.critic, SeparateCritic):
            self.networks.append(self.critic.scorer.network)
        self.controller = KLController(config.kl_coef, config.kl_target)
        self.setup["critic"] = origin

    def update(self, groups: list[Group]) -> dict[str, Any]:
        config = self.config
        samples = [sample for group in groups for sample in group if sample.score.total is not None]
        if not samples:
            return {"loss": 0.0, "grad_norm": 0.0, "kl": None, "sampler_gap": 0.0}
        lengths = torch.tensor([len(sample.reply.tokens) for sample in samples])
        scores = [(each.score.total or 0.0) - config.unfinished_penalty * (not each.reply.finished) for each in samples]
        # The sampler is the policy that acted, so its log-probs are the old ones, with no pass to get them.
        old = self.sampler_logprobs(samples).cpu()
        reference, values = self.reference_and_values(samples)
        penalties = self.controller.coef * k1(old, reference)
        advantages = token_advantages(config, torch.tensor(scores), penalties, values, lengths)
        by_sample = torch.stack([old, values, whiten(advantages), advantages + values], 1).split(lengths.tolist())

        updates = [
            self.train_on([samples[index] for index in indices], [by_sample[index] for index in indices])
            for indices in self.minibatches(len(samples))
        ]
        figures = {"kl": k3(old, reference).mean().item(), "kl_coef": self.controller.coef}
        self.controller.update(figures["kl"])
        return combine_updates(updates) | figures | {"value_loss": mean(each["value_loss"] for each in updates)}

    @torch.no_grad()
    def reference_and_values(self, samples: Sequence[Sample]) -> Tensor:
        """→ [2, N]. Shares are consecutive runs, so joining them in rank order restores the order."""
        mine = []
        for batch in self.my_batches([[sample.continuation] for sample in samples]):
            continuations = [samples[index].continuation for index in batch]
            reference = self.policy.reference_logprobs(continuations, self.config.temperature)
            mine.append(torch.stack([reference, self.critic.values(continuations)]).cpu().numpy())
        return torch.cat([torch.from_numpy(part) for share in self.cluster.gather(mine) for part in share], 1)

    def train_on(self, samples: Sequence[Sample], by_sample: Sequence[Tensor]) -> dict[str, Any]:
        """One update. Each sample comes with its old log-probs, old values, advantages and returns."""
        config, device = self.config, self.network.device
        weight = loss_weights(torch.tensor([len(each) for each in by_sample]), "token")[0].item()
        sums, gap = torch.zeros(2, device=device), torch.zeros((), device=device)
        for batch in self.my_batches([[sample.continuation] for sample in samples]):
            old, old_values, advantages, returns = torch.cat([by_sample[index] for index in batch]).to(device).T
            continuations = [samples[index].continuation for index in batch]
            current, values = self.critic.logprobs_and_values(continuations, config.temperature)
            policy_loss = weight * clipped_surrogate(current - old, advantages, config.clip, config.clip).sum()
            value_loss = weight * clipped_value_loss(values, old_values, returns, config.value_clip).sum()
            loss = policy_loss + config.value_coef * value_loss
            loss.backward()
            sums += torch.stack([loss, value_loss]).detach()
            gap = gap.maximum((current.detach() - old).abs().max())
        return self.finish_update(dict(zip(("loss", "value_loss"), sums.tolist(), strict=True)), gap.item())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"controller": self.controller.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.controller.load_state_dict(state["controller"])


def _make_critic(config: PPOConfig, job: OnlineJob, inputs: Inputs) -> tuple[SharedCritic | SeparateCritic, str]:
    """A reward model that reads the policy's tokens already knows what a reply is worth, so it makes a good start."""
    policy, cluster = job.policy, job.cluster
    kindred = [
        reward
        for reward, _ in job.rewards.parts.values()
        if isinstance(reward, ModelReward) and reward.label is None and reward.reads_tokens_of(policy)
    ]
    if config.critic == "shared" or (config.critic == "auto" and not kindred):
        return SharedCritic(policy.network), "a head on the policy"
    source, codec = (
        (kindred[0].source, kindred[0].codec) if kindred else (inputs.get("model", config.model), policy.codec)
    )
    scorer = Scorer.trainable(source, codec, config, cluster.device, cluster.dtype)
    return SeparateCritic(policy.network, scorer), f"a copy of the {'reward model' if kindred else 'policy'}"
