"""The settings of every `rlhf` command. Nothing here imports torch, so --help and errors are quick."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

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
    Seed,
    Settings,
    json_object,
)
from classic.runtime.errors import UserError
from rlhf.variants import VARIANTS, Objective

_MOST_COMPLETIONS_PER_STEP = 2**20


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    """The settings of any command that reads rows."""

    data: str = ""
    """A file, a folder with train.* and test.*, or a Hub id (ID, ID:CONFIG, ID:CONFIG@SPLIT)."""
    columns: tuple[str, ...] = ()
    """Your own column names, as in: prompt=Frage answer=Loesung. `label=` says that no column has that meaning."""
    prompt_suffix: str = ""
    """Text to add to the end of every prompt, such as how to mark the answer."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """The settings of any command that runs a model."""

    model: str = ""
    """A Hub id, a model folder, an adapter folder or a run folder. `score` and `data` take only its tokenizer."""
    raw_text: bool = False
    """Give the model plain text, without its chat template."""
    device: Literal["auto", "cpu", "cuda", "mps", "xpu"] = "auto"
    """Where to run. auto is a CUDA GPU if there is one, and otherwise the CPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of matmuls. auto is bfloat16 where that is fast, float16 on older GPUs, and else float32."""
    threads: Count = 0
    """CPU threads for each process. 0 shares out the cores."""
    template_kwargs: str = "{}"
    """Arguments for the chat template, as JSON, such as '{"enable_thinking": false}' for Qwen3."""
    chat_template: str = ""
    """A Jinja file, or a model's folder or Hub id, whose chat template takes the place of the model's own."""
    inherit_format: bool = True
    """Use the --raw-text and --template-kwargs that the model was trained with, and in `eval` its --prompt-suffix."""
    micro_batch_tokens: Count = 0
    """Tokens a forward pass. 0 chooses by memory. It changes the result only by rounding."""
    trust_remote_code: bool = False
    """Let models and reward models run the Python code that comes with them."""

    @property
    def parsed_template_kwargs(self) -> dict[str, Any]:
        return json_object("template_kwargs", self.template_kwargs)


KIND_OF_DATA: dict[str, Literal["prompts", "completions", "pairs"]] = {
    "sft": "completions",
    "dpo": "pairs",
    "reward": "pairs",
    "grpo": "prompts",
    "ppo": "prompts",
}


@dataclass(frozen=True, kw_only=True)
class PreviewConfig(ModelConfig, DataConfig):
    """Print rows as the trainers read them, or with --model the text that it would see and the spans in the loss."""

    trainer: Literal["sft", "dpo", "reward", "grpo", "ppo"] | None = None
    """Whose view to show. Default: sft with --model, and otherwise the most that the rows offer."""
    limit: PositiveCount | None = None
    """The most rows to print. Default: all."""


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ModelConfig, DataConfig):
    """Print the reward of each row, a line of JSON each."""

    reward: tuple[str, ...] = ()
    """gsm8k, math, finished, brevity, file.py:function, a reward model, or CLASSIFIER:LABEL.

    Several add up. Give one a weight as in brevity=0.2."""


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(ScoreConfig):
    """The settings of the commands that write replies and score them."""

    judge: tuple[str, ...] = ()
    """A second reward, used only in evaluation. If --reward rises and this does not, it is being gamed."""
    max_new_tokens: PositiveCount = 256
    """A completion is cut off here, or where the model's context ends."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(SamplingConfig):
    """Answer the test split of --data, or all of a single file, and print the metrics as JSON."""

    baseline: str = ""
    """A second model, to compare with on the same prompts and the same random draws."""
    group_size: BatchCount = 1
    """Completions a prompt. Several give pass@k."""
    temperature: Amount | None = None
    """Default: 0, the likeliest token, for one completion a prompt, and 1 for several."""
    eval_limit: PositiveCount | None = None
    """The most rows to evaluate on. Default: all."""
    seed: Seed = 0
    """Decides the random draws."""
    keep_trained: bool = False
    """Evaluate on the prompts that a model or its reward was trained on too. Then there is no verdict."""
    replies: str | None = None
    """A new file to write every scored completion to, as JSON Lines."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size > 1 and self.temperature == 0:
            raise UserError("At --temperature 0, all the completions of a --group-size would be the same. Raise it.")

    @property
    def sampling_temperature(self) -> float:
        return float(self.group_size > 1) if self.temperature is None else self.temperature


@dataclass(frozen=True, kw_only=True)
class ChatConfig(ModelConfig):
    """Talk to a model. /reset starts again, and Ctrl-D leaves."""

    compare: bool = False
    """Show the model that a run started from beside it."""
    baseline: str = ""
    """Show this model beside it."""
    system: str = ""
    """A system prompt."""
    temperature: Amount = 0.7
    """0 takes the likeliest token."""
    max_new_tokens: PositiveCount = 256
    """A reply is cut off here."""
    seed: Seed = 0
    """Decides the random draws."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig, ModelConfig, DataConfig):
    """The settings of every trainer."""

    default_lrs: ClassVar[tuple[float, float]] = (1e-4, 2e-6)
    known_by_content = ("model", "chat_template", "data", "eval_data", "reward", "judge")

    eval_data: str | None = None
    """Held-out data. Default: the test split of --data, or else a share of its prompts."""
    eval_share: Annotated[float, Gt(0), Lt(1)] | None = None
    """The share of prompts to hold out where there is no test split. Default: a tenth, or what --eval-limit needs."""
    eval_limit: Count = 200
    """The most rows to evaluate on. 0 evaluates nothing and holds nothing out."""
    lr: Amount | None = None
    """The learning rate. Default: the trainer's own, which is higher for LoRA."""
    anneal_lr: bool = False
    """Lower the learning rate in a straight line, to 0 after the last step."""
    lora_rank: Count = 16
    """0 trains every weight."""
    lora_alpha: PositiveCount = 32
    """LoRA's update is scaled by alpha / rank."""
    max_grad_norm: PositiveAmount = 1.0
    """A gradient with a larger norm is scaled down to this."""
    weight_decay: Amount = 0.0
    """AdamW's."""
    adam_eps: PositiveAmount = 1e-8
    """AdamW's."""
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
    """Rollouts to train on."""
    prompts_per_step: PositiveCount = 8
    """Prompts a rollout, over all processes."""
    group_size: BatchCount = 1
    """Completions a prompt."""
    temperature: PositiveAmount = 1.0
    """For sampling, and for every log-prob."""
    eval_temperature: Amount = 0.0
    """For held-out evaluation. 0 takes the likeliest token."""
    passes: PositiveCount = 1
    """Passes over each rollout."""
    minibatches: PositiveCount = 1
    """Updates a pass."""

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
    """Completions a prompt. They are compared with each other, so there must be at least 2."""
    variant: Literal["grpo", "dr-grpo", "dapo", "gspo", "rloo"] = "grpo"
    """Decides whichever of the settings below are left as None."""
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
    """Use one importance ratio a completion, and not one a token."""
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
    """Steer β so that the KL a token nears this. Default: β stays fixed."""
    unfinished_penalty: Amount | None = None
    """Taken off the score of a completion that is cut off. Default: 1 if over 75% finish at the first step, else 0."""
    gamma: Fraction = 1.0
    """The discount a token."""
    gae_lambda: Fraction = 0.95
    """GAE's λ."""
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
    """Rows a step, over all processes."""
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
