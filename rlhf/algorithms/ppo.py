"""PPO for RLHF (Ziegler et al. 2019): rewards where turns end, −β log(π / reference) at every token, and GAE."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from classic.core.advantages import gae, whiten
from classic.core.kl import KLController, k1, k3
from classic.core.policy import sampler_correction
from classic.core.value import clipped_value_loss
from classic.core.weights import loss_weights
from classic.runtime.logging.terminal import say
from classic.runtime.run.trainer import Outcome
from rlhf.config import PPOConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.critic import SeparateCritic, SharedCritic
from rlhf.model.network import Network
from rlhf.model.scorer import Scorer
from rlhf.training import Batch, Loss, OnlineTrainer
from rlhf.training.trainer import Inputs
from rlhf.types import Continuation, Trajectory

_MOST_REPLIES = 0.75


def rewards_per_token(trajectory: Trajectory, penalty: float) -> Tensor:
    """What an environment paid for a turn is at that turn's last token, and all else is at the very last one."""
    ends = torch.tensor([len(turn.tokens) for turn in trajectory.turns]).cumsum(0) - 1
    paid = trajectory.episode.rewards[:-1] if trajectory.episode else []
    rewards = torch.zeros(len(trajectory.tokens))
    rewards[ends[: len(paid)]] = rewards.new_tensor(paid)
    rewards[-1] = (trajectory.reward or 0.0) - sum(paid) - penalty
    return rewards


def token_advantages(
    config: PPOConfig, rewards: Tensor, values: Tensor, lengths: Tensor, truncated: Tensor, final_values: Tensor
) -> Tensor:
    """GAE over the model's own tokens [N], so that it steps over what tools and environments say.

    A trajectory that is `truncated` [B] goes on from its one of the `final_values`. The others terminate, and that
    includes a reply that was cut off, since it has been given its score.
    """
    last = lengths.cumsum(0) - 1
    ended, terminated = (
        torch.zeros_like(values, dtype=torch.bool).index_fill_(0, each, True) for each in (last, last[~truncated])
    )
    next_values = values.roll(-1).index_put((last[truncated],), final_values)
    return gae(rewards, values, next_values, terminated, ended, config.gamma, config.gae_lambda)


class PPO(OnlineTrainer):
    config: PPOConfig
    overridable = ("policy_loss",)
    critic: SharedCritic | SeparateCritic

    def __init__(self, config: PPOConfig, distributed: Distributed, inputs: Inputs) -> None:
        super().__init__(config, distributed, inputs)
        self.controller = KLController(config.kl_coef, config.kl_target)
        self.unfinished_penalty = config.unfinished_penalty
        self.setup["critic"] = self.critic_origin

    def train_step(self) -> Outcome:
        config, groups = self.config, self.rollout()
        if not (trajectories := [each for group in groups for each in group if each.reward is not None]):
            return self.finish_step(groups, [{"loss": 0.0, "grad_norm": 0.0, "kl": None, "sampler_gap": 0.0}])
        batch, cut_off = Batch.of(trajectories), self.penalties_for_cut_off(trajectories)
        rewards = torch.cat([*map(rewards_per_token, trajectories, cut_off)])

        # The sampler rounds differently, so its log-probs would put noise into the ratio and the KL penalty.
        old, values = self.engine.forward(batch, lambda each: torch.stack(self.logprobs_and_values(each), 1)).T
        reference = self.reference_logprobs(batch, config.temperature)
        penalties = self.controller.coef * k1(old, reference)
        advantages = token_advantages(config, rewards - penalties, values, batch.lengths, *self.ends(trajectories))
        batch.per_token |= {"old_logprobs": old, "reference_logprobs": reference, "old_values": values}
        batch.per_token |= {"advantages": whiten(advantages), "returns": advantages + values}

        is_shared, updates = isinstance(self.critic, SharedCritic), []
        losses = [self.joint_loss] if is_shared else [self.policy_loss, self.value_loss]
        for minibatch in self.in_passes(batch.split(config.minibatches)):
            minibatch.per_token["weights"] = minibatch.repeated_per_token(loss_weights(minibatch.lengths, "token"))
            loss, outputs = self.engine.forward_backward(minibatch, *losses)
            grad_norm = self.engine.step()
            gap, value_loss = self.sampler_gap(minibatch, outputs["logprobs"]), outputs["value_loss"].sum().item()
            updates.append({"loss": loss, "value_loss": value_loss, "grad_norm": grad_norm, "sampler_gap": gap})

        metrics = {"kl": k3(old, reference).mean().item(), "kl_coef": self.controller.coef}
        metrics |= {"kl_penalty": penalties.sum().item() / len(batch), "unfinished_penalty": fmean(cut_off)}
        self.controller.update(metrics["kl"])
        return self.finish_step(groups, updates, metrics)

    def policy_loss(self, batch: Batch, logprobs: Tensor | None = None) -> Loss:
        """−min(ρ A, clip(ρ) A) for each token, where ρ is the ratio of its new probability to its old."""
        config, old = self.config, batch["old_logprobs"]
        logprobs = self.network.logprobs(batch.sequences, config.temperature) if logprobs is None else logprobs
        extras = self.loss_extras(batch, logprobs, old)
        losses = self.overrides.policy_losses(logprobs - old, batch["advantages"], config.clip, config.clip, extras)
        return batch["weights"] * sampler_correction(old, batch["sampler_logprobs"]) * losses, {"logprobs": logprobs}

    def value_loss(self, batch: Batch, values: Tensor | None = None) -> Loss:
        """½ (V − return)² for each token, or the same for the clipped V if that is larger."""
        values = self.critic.values(batch.sequences) if values is None else values
        losses = clipped_value_loss(values, batch["old_values"], batch["returns"], self.config.value_clip)
        losses = batch["weights"] * losses
        return self.config.value_coef * losses, {"value_loss": losses}

    def joint_loss(self, batch: Batch) -> Loss:
        """Both losses from one forward pass, for a critic that shares the policy's trunk."""
        logprobs, values = self.logprobs_and_values(batch)
        policy_losses, policy_outputs = self.policy_loss(batch, logprobs)
        value_losses, value_outputs = self.value_loss(batch, values)
        return policy_losses + value_losses, policy_outputs | value_outputs

    def logprobs_and_values(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if isinstance(self.critic, SharedCritic):
            return self.critic.logprobs_and_values(batch.sequences, self.config.temperature)
        return self.network.logprobs(batch.sequences, self.config.temperature), self.critic.values(batch.sequences)

    def ends(self, trajectories: list[Trajectory]) -> tuple[Tensor, Tensor]:
        """Which episodes were truncated, and the value of the state that each of those was left in."""
        states = [each.episode and each.episode.unfinished_state for each in trajectories]
        left = Batch([[Continuation.after(state)] for state in states if state])
        values = self.engine.forward(left, lambda each: self.critic.values(each.sequences)) if left else torch.zeros(0)
        return torch.tensor([bool(state) for state in states]), values

    def penalties_for_cut_off(self, trajectories: list[Trajectory]) -> list[float]:
        """If few replies end by themselves, they may not be meant to, and a penalty would become the whole task."""
        if self.unfinished_penalty is None:
            finished = fmean(each.finished for each in trajectories)
            self.unfinished_penalty = float(finished > _MOST_REPLIES)
            say(f"{finished:.0%} of the first replies finish, so --unfinished-penalty is {self.unfinished_penalty:g}.")
        return [self.unfinished_penalty * (not each.finished) for each in trajectories]

    def build_other_networks(self) -> list[Network | nn.Module]:
        """A reward model that reads the policy's tokens knows what a reply is worth, and so makes a good critic."""
        config, policy = self.config, self.policy
        usable = [each for each in self.rewards.models if each.label is None and each.reads_tokens_of(policy)]
        if config.critic == "shared" or (config.critic == "auto" and not usable):
            self.critic, self.critic_origin = SharedCritic(policy.network, self.distributed), "a head on the policy"
        else:
            start = usable[0] if usable else policy
            self.critic = SeparateCritic(
                Scorer.trainable(start.pretrained, start.chat_format, config, self.distributed)
            )
            self.critic_origin = f"a copy of the {'reward model' if usable else 'policy'}"
        return [self.critic.trained]

    def state_dict(self) -> dict[str, Any]:
        own = {"controller": self.controller.state_dict(), "unfinished_penalty": self.unfinished_penalty}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.controller.load_state_dict(state["controller"])
        self.unfinished_penalty = state.get("unfinished_penalty", self.unfinished_penalty)
