"""The settings that commands share, and those of the commands that do not train."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from classic.runtime.config import (
    Amount,
    BatchCount,
    Count,
    PositiveCount,
    Seed,
    Settings,
    json_object,
)
from classic.runtime.errors import UserError

_TOPICS = {
    "model": "model baseline lora_rank lora_alpha trust_remote_code",
    "data": "data columns max_length",
    "prompt format": "prompt_suffix raw_text template_kwargs chat_template inherit_format",
    "rewards": "reward judge",
    "tools and environments": "tools env max_turns tool_timeout max_response_length",
    "sampling": "prompts_per_step group_size max_new_tokens temperature",
    "optimisation": "steps epochs batch_size passes minibatches lr anneal_lr max_grad_norm weight_decay adam_eps",
    "evaluation": "eval_data eval_share eval_limit eval_every eval_temperature export_best keep_trained replies",
    "run folder": "out resume seed save_every log_with",
    "hardware": "device dtype threads micro_batch_tokens activation_checkpointing fsdp",
}


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    """The settings of any command that reads rows."""

    topics = _TOPICS
    data: str = ""
    """A file, a folder with train.* and test.*, or a Hub id (ID, ID:CONFIG, ID:CONFIG@SPLIT)."""
    columns: tuple[str, ...] = ()
    """Your own column names, as in: prompt=Frage answer=Loesung. `label=` says that no column has that meaning."""
    prompt_suffix: str = ""
    """Text to add to the end of every prompt, such as how to mark the answer."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """The settings of any command that runs a model."""

    topics = _TOPICS
    model: str = ""
    """A Hub id, a model folder, an adapter folder or a run folder. `score` and `data` take only its tokenizer."""
    raw_text: bool = False
    """Give the model plain text, without its chat template."""
    device: Literal["auto", "cpu", "cuda", "mps", "xpu"] = "auto"
    """Where to run. auto is a CUDA GPU if there is one, and otherwise the CPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of matmuls. auto is bfloat16 where that is fast, float16 on older GPUs, and else float32."""
    threads: Count = 0
    """CPU threads per process. 0 divides the cores among the processes."""
    template_kwargs: str = "{}"
    """Arguments for the chat template, as JSON, such as '{"enable_thinking": false}' for Qwen3."""
    chat_template: str = ""
    """A Jinja file, or a model's folder or Hub id, whose chat template takes the place of the model's own."""
    inherit_format: bool = True
    """Use the --raw-text and --template-kwargs that the model was trained with, and in `eval` its --prompt-suffix."""
    micro_batch_tokens: Count = 0
    """Tokens per forward pass. 0 chooses by the memory available. It changes the result only by rounding."""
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
    """Show the rows as this trainer reads them. Default: sft with --model, and otherwise what the rows suit."""
    limit: PositiveCount | None = None
    """The most rows to print. Default: all."""


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ModelConfig, DataConfig):
    """Print the reward of each row, a line of JSON each."""

    reward: tuple[str, ...] = ()
    """gsm8k, math, finished, brevity, file.py:function, a reward model, or CLASSIFIER:LABEL.

    Several add up. Give one a weight as in brevity=0.2."""


@dataclass(frozen=True, kw_only=True)
class ToolConfig(ModelConfig):
    """The settings of the commands in which a model can call tools."""

    tools: tuple[str, ...] = ()
    """Functions that the model may call, each as file.py:function. They need type hints and a docstring."""
    max_turns: PositiveCount | None = None
    """The most replies in an episode. Default: 10, or 100 with --env."""
    tool_timeout: Annotated[float, Ge(0), Le(10**6)] = 30
    """Seconds until a call is answered with an error. With 0 there is no limit, and tools run in the main thread."""
    max_response_length: PositiveCount = 8000
    """The most characters in a tool's result or a later observation. The rest is cut, and that is counted."""


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(ScoreConfig, ToolConfig):
    """The settings of the commands that write replies and score them."""

    env: str = ""
    """A text environment: file.py:Class, a function that makes one, a gymnasium id, gem:ID, or guess-the-number.

    --data and --reward are then optional."""
    judge: tuple[str, ...] = ()
    """A second reward, used only in evaluation. If --reward rises and this does not, it is being gamed."""
    max_new_tokens: PositiveCount = 256
    """The most tokens in a completion, or in each turn of an episode. It also ends where the model's context does."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(SamplingConfig):
    """Answer the test split of --data, or a single file, and print the metrics as JSON."""

    baseline: str = ""
    """A second model, to compare with on the same prompts and the same random draws."""
    group_size: BatchCount = 1
    """Completions per prompt. With several, pass@k is reported."""
    temperature: Amount | None = None
    """The sampling temperature. Default: 0 (greedy) for one completion per prompt, and 1 for several."""
    eval_limit: PositiveCount | None = None
    """The most rows to evaluate on. Default: all, or 200 starts of an environment that has no --data."""
    seed: Seed = 0
    """The seed for sampling."""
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
class ChatConfig(ToolConfig):
    """Talk to a model. /reset starts again, and Ctrl-D leaves."""

    compare: bool = False
    """Show the model that a run started from beside it."""
    baseline: str = ""
    """A second model to show beside it."""
    system: str = ""
    """A system prompt."""
    temperature: Amount = 0.7
    """The sampling temperature. 0 is greedy decoding."""
    max_new_tokens: PositiveCount = 256
    """The most tokens in a reply."""
    seed: Seed = 0
    """The seed for sampling."""
