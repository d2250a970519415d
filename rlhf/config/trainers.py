"""The settings of the trainers."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from annotated_types import Gt, Lt

from classic.runtime.config import (
    Amount,
    BatchCount,
    Count,
    Fraction,
    GroupSize,
    PositiveAmount,
    PositiveCount,
    RunConfig,
)
from classic.runtime.errors import UserError
from rlhf.config.commands import DataConfig, ModelConfig, SamplingConfig
from rlhf.config.variants import VARIANTS, Objective

_MOST_COMPLETIONS_PER_STEP = 2**20


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig, ModelConfig, DataConfig):
    """The settings of every trainer."""

    default_lrs: ClassVar[tuple[float, float]] = (1e-4, 2e-6)
    known_by_content = ("model", "chat_template", "data", "eval_data", "reward", "judge", "tools", "env")

    eval_data: str | None = None
    """Held-out data. Default: the test split of --data, or else a share of its prompts."""
    eval_share: Annotated[float, Gt(0), Lt(1)] | None = None
    """The share of prompts to hold out where there is no test split. Default: a tenth, or what --eval-limit needs."""
    eval_limit: Count = 200
    """The most rows to evaluate on. 0 evaluates nothing and holds nothing out."""
    lr: Amount | None = None
    """The learning rate. Default: the trainer's own, which is higher for LoRA."""
    anneal_lr: bool = False
    """Decay the learning rate linearly, to 0 after the last step."""
    lora_rank: Count = 16
    """The rank of the LoRA adapters. 0 trains every weight instead."""
    lora_alpha: PositiveCount = 32
    """LoRA's update is scaled by alpha / rank."""
    max_grad_norm: PositiveAmount = 1.0
    """A gradient with a larger norm is scaled down to this."""
    weight_decay: Amount = 0.0
    """The weight decay of AdamW."""
    adam_eps: PositiveAmount = 1e-8
    """The ε that AdamW adds to its denominator."""
    activation_checkpointing: bool = False
    """Always recompute activations in the backward pass. By default that is done only where memory is short."""
    fsdp: bool = False
    """Shard weights, gradients and the optimiser over the processes, with FSDP2."""
    export_best: bool = False
    """Export the checkpoint that did best at --eval-every. Half of the held-out prompts pick it, and half judge it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.export_best and not (self.eval_every and self.eval_limit):
            raise UserError("--export-best needs --eval-every, and held-out rows to evaluate on.")

    @property
    def learning_rate(self) -> float:
        with_lora, in_full = self.default_lrs
        return self.lr if self.lr is not None else with_lora if self.lora_rank else in_full


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(TrainConfig, SamplingConfig):
    """The settings of the trainers that learn from their own samples."""

    steps: PositiveCount = 100
    """Training steps. Each is one rollout and the updates made from it."""
    prompts_per_step: PositiveCount = 8
    """Prompts per rollout, over all processes."""
    group_size: BatchCount = 1
    """Completions per prompt."""
    temperature: PositiveAmount = 1.0
    """The sampling temperature. Log-probs in the loss use it too."""
    eval_temperature: Amount = 0.0
    """The sampling temperature in held-out evaluation. 0 is greedy decoding."""
    passes: PositiveCount = 1
    """Passes over each rollout, which PPO calls epochs."""
    minibatches: PositiveCount = 1
    """Optimiser steps per pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minibatches > self.prompts_per_step * self.group_size:
            raise UserError(f"--minibatches {self.minibatches} is more than the completions in a step.")
        if self.prompts_per_step * self.group_size > _MOST_COMPLETIONS_PER_STEP:
            raise UserError(
                f"--prompts-per-step times --group-size is over the limit of {_MOST_COMPLETIONS_PER_STEP:,}."
            )


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(OnlineConfig):
    """Fine-tune a model with GRPO: sample a group for each prompt, and move towards its better members."""

    group_size: GroupSize = 8
    """Completions per prompt. They are compared with each other, so there must be at least 2."""
    variant: Literal["grpo", "dr-grpo", "dapo", "gspo", "rloo"] = "grpo"
    """The published variant, which supplies the defaults of the settings below."""
    kl_coef: Amount | None = None
    """The weight of the KL penalty to the starting model. 0.04 for grpo and rloo, otherwise 0."""
    clip_low: Amount | None = None
    """The ratio is clipped below at 1 minus this."""
    clip_high: Amount | None = None
    """The ratio is clipped above at 1 plus this."""
    loss_average: Literal["token", "sequence", "constant"] | None = None
    """Average over tokens, over completions, or divide by a constant."""
    divide_by_std: bool | None = None
    """Divide advantages by their group's standard deviation."""
    leave_one_out: bool | None = None
    """Leave each completion out of its own baseline."""
    sequence_ratio: bool | None = None
    """Use one importance ratio per completion, instead of one per token."""
    dynamic_sampling: bool | None = None
    """Sample more prompts, to replace groups whose rewards are all equal."""
    ignore_unfinished: bool | None = None
    """Leave completions that were cut off out of the loss."""
    sampling_rounds: PositiveCount = 4
    """The most rollouts that dynamic sampling takes for one step."""

    @property
    def objective(self) -> Objective:
        preset = VARIANTS[self.variant]
        given = {name: getattr(self, name) for name in vars(preset)}
        return replace(preset, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnlineConfig):
    """Fine-tune a model with PPO: a critic values each token, and a KL penalty is part of the reward."""

    prompts_per_step: PositiveCount = 32
    passes: PositiveCount = 2
    adam_eps: PositiveAmount = 1e-5
    critic: Literal["auto", "shared", "separate"] = "auto"
    """auto is a copy of the reward model where it has the policy's tokenizer, and else a head on the policy."""
    kl_coef: Amount = 0.05
    """The weight β of the KL penalty to the starting model."""
    kl_target: PositiveAmount | None = None
    """Adapt β so that the KL per token approaches this. Default: β stays fixed."""
    unfinished_penalty: Amount | None = None
    """The penalty for a completion that is cut off. Default: 1 if over 75% finish at the first step, else 0."""
    gamma: Fraction = 1.0
    """The discount factor per token."""
    gae_lambda: Fraction = 0.95
    """The λ of generalised advantage estimation."""
    clip: Amount = 0.2
    """The ratio is clipped this far from 1."""
    value_clip: Amount = 0.2
    """Values are clipped this far from their old ones."""
    value_coef: Amount = 0.1
    """The weight of ½ (V − return)²."""


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(TrainConfig):
    """The settings of the trainers that learn from fixed data."""

    eval_limit: Count = 1000
    anneal_lr: bool = True
    epochs: PositiveAmount = 1
    """Passes over the data."""
    steps: PositiveCount | None = None
    """Stop after this many batches, in place of --epochs."""
    batch_size: PositiveCount = 16
    """Rows per step, over all processes."""
    max_length: PositiveCount = 2048
    """A row with more tokens is dropped and counted. None is ever cut."""


@dataclass(frozen=True, kw_only=True)
class SFTConfig(OfflineConfig):
    """Fine-tune a model on demonstrations, with the loss on the assistant's turns only."""

    default_lrs = (2e-4, 2e-5)


@dataclass(frozen=True, kw_only=True)
class DPOConfig(OfflineConfig):
    """Fine-tune a model on preference pairs with DPO."""

    default_lrs = (5e-5, 1e-6)
    beta: PositiveAmount = 0.1
    """The scale of the implicit reward. A larger one stays closer to the starting model."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig(OfflineConfig):
    """Train a reward model on preference pairs."""

    default_lrs = (1e-4, 1e-5)
    batch_size: PositiveCount = 8
    probe_rows: Count = 1000
    """A decoder's new head is first fitted to this many pairs, with the model frozen. 0 starts it at zero."""
    margin: Amount = 0.0
    """How far ahead the chosen reply should be, for rows with no `margin` column."""
    centring_coef: Amount = 0.01
    """The weight of the term that keeps scores centred on 0."""
