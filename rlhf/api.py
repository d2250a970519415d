"""The Python functions behind the commands.

An object passed by keyword takes the place of the config's name for it. A model object is copied, not
changed: the trained model is in the folder `run.model`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from classic.runtime.config import GIVEN
from classic.runtime.logging.terminal import name_of
from classic.runtime.run.resuming import earlier_record
from classic.runtime.run.secrets import redact
from rlhf.config import (
    KIND_OF_DATA,
    ChatConfig,
    DataConfig,
    DPOConfig,
    EvalConfig,
    GRPOConfig,
    ModelConfig,
    OnlineConfig,
    PPOConfig,
    PreviewConfig,
    RewardConfig,
    ScoreConfig,
    SFTConfig,
    TrainConfig,
)

# Each function imports what it needs when it is called, so that `import rlhf` does not wait for torch.
if TYPE_CHECKING:
    from classic.runtime.run.trainer import Run, Trainer
    from rlhf.data.sources import DataSource
    from rlhf.evaluation.command import EvalInputs
    from rlhf.model.loading import ModelSource
    from rlhf.rewards.mix import RewardSources
    from rlhf.rollout.episodes.tools import Tool
    from rlhf.training.trainer import Inputs, ModelTrainer

_ONLINE_INPUTS = ("reward", "judge", "tools", "env", "environment_factory", "advantages", "policy_loss")


def grpo(config: GRPOConfig, **inputs: Unpack[Inputs]) -> Run:
    """Fine-tune against a reward with GRPO, or one of its variants."""
    from rlhf.algorithms.grpo import GRPO

    return train(GRPO, config, **inputs)


def ppo(config: PPOConfig, **inputs: Unpack[Inputs]) -> Run:
    """Fine-tune against a reward with PPO."""
    from rlhf.algorithms.ppo import PPO

    return train(PPO, config, **inputs)


def reward(config: RewardConfig, **inputs: Unpack[Inputs]) -> Run:
    """Train a reward model on preference pairs."""
    from rlhf.algorithms.reward import RewardModel

    return train(RewardModel, config, **inputs)


def sft(config: SFTConfig, **inputs: Unpack[Inputs]) -> Run:
    """Fine-tune on demonstrations."""
    from rlhf.algorithms.sft import SFT

    return train(SFT, config, **inputs)


def dpo(config: DPOConfig, **inputs: Unpack[Inputs]) -> Run:
    """Fine-tune on preference pairs, with no reward model."""
    from rlhf.algorithms.dpo import DPO

    return train(DPO, config, **inputs)


def train(trainer: type[ModelTrainer], config: TrainConfig, **inputs: Unpack[Inputs]) -> Run:
    """Run any trainer class, your own included, with a run folder, checkpoints, evaluation and a verdict."""
    from classic.runtime.errors import RunStopped
    from classic.runtime.run import loop
    from rlhf.distributed.processes import Distributed
    from rlhf.model.fingerprint import fingerprint
    from rlhf.model.loading import Pretrained
    from rlhf.model.memory import is_out_of_memory

    command = trainer.command or trainer.__name__.lower()
    online = _ONLINE_INPUTS if isinstance(config, OnlineConfig) else ()
    given = _given(command, inputs, ("model", "tokenizer", "data", "eval_data", "callbacks", *online))
    config = _as_first_run(config)
    distributed = Distributed(config)

    def build() -> Trainer:
        built = trainer(config, distributed, given)  # type: ignore[call-arg]
        built.setup |= {GIVEN + name: _recorded(name, each) for name, each in given.items() if hasattr(config, name)}
        built.setup["base_model"] = fingerprint(Pretrained(given.get("model", config.model), config.trust_remote_code))
        return built

    try:
        with distributed.together():
            return loop.train(f"rlhf {command}", config, build, inputs.get("callbacks") or (), distributed)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Use LoRA or a smaller model, or shard it over several processes with --fsdp."
        raise RunStopped(f"There is not enough memory for the weights and their optimiser. {advice}") from error


def _as_first_run(config: TrainConfig) -> TrainConfig:
    """A run that began in format version 1 goes on with that version's defaults."""
    from rlhf.data import version_1

    if not version_1.made(record := earlier_record(config)):
        return config
    if isinstance(config, PPOConfig) and config.unfinished_penalty is None:
        config = replace(config, unfinished_penalty=record.get("unfinished_penalty"))
    return replace(config, inherit_format=False)


def _recorded(name: str, given: Any) -> Any:
    """What a run's card and report should call an argument. An object that has no name is left blank."""
    if isinstance(given, str | Path):
        return redact(str(given))
    if name == "env":
        return name_of(given if callable(given) else type(given))
    if name not in ("reward", "judge", "tools"):
        return ""
    if isinstance(given, list | tuple):
        return " ".join(_recorded(name, each) for each in given)
    return name_of(given) if callable(given) else f"× {given}"


def evaluate(config: EvalConfig, **inputs: Unpack[EvalInputs]) -> dict[str, Any]:
    """Metrics with their 95% intervals. With a baseline, also its metrics and a `verdict`."""
    from rlhf.distributed.processes import Distributed
    from rlhf.evaluation.command import EvalInputs, Evaluation

    given = _given("evaluate", inputs, EvalInputs.__annotations__)
    distributed = Distributed(config)
    with distributed.together():
        return Evaluation(config, distributed, given).run()


def chat(
    config: ChatConfig,
    lines: Iterable[str] | None = None,
    *,
    model: ModelSource | None = None,
    baseline: ModelSource | None = None,
    tools: Sequence[Tool | str] | None = None,
) -> None:
    """Print the model's answer to each line, by default as they are typed."""
    from rlhf.evaluation.conversation import converse, load_speakers, typed_lines

    given = _given("chat", {"model": model, "baseline": baseline, "tools": tools}, ("model", "baseline", "tools"))
    speakers = load_speakers(config, given)
    converse(speakers, typed_lines() if lines is None else lines)


def _given(function: str, inputs: Mapping[str, Any], accepted: Iterable[str]) -> Any:
    if unknown := inputs.keys() - set(accepted):
        raise TypeError(f"rlhf.{function}() takes no `{min(unknown)}=`. Settings go in its config.")
    return {name: str(each) if isinstance(each, Path) else each for name, each in inputs.items() if each is not None}


def device_of(config: ModelConfig) -> str:
    """The type of device that these settings run on, such as "cuda" or "cpu"."""
    from rlhf.distributed.devices import choose_device

    return choose_device(config)


def bundled_data(name: Literal["word_problems", "reviews"]) -> str:
    """The folder of a data set that is installed with the package."""
    return str(resources.files("rlhf.bundled") / name)


def read_data(config: DataConfig, *, data: DataSource | None = None) -> Iterator[dict[str, Any]]:
    """The rows as the trainers read them. A `PreviewConfig` with a model gives the text that the model would see."""
    if isinstance(config, PreviewConfig) and config.model:
        from rlhf.evaluation.preview import rendered_rows

        return rendered_rows(config, data)

    from rlhf.data.intake import read_examples

    trainer, limit = (config.trainer, config.limit) if isinstance(config, PreviewConfig) else (None, None)
    examples = read_examples(config, KIND_OF_DATA[trainer] if trainer else None, data)
    # The rows past the limit are still read, so that the report on stderr is of them all.
    return (example.as_row() for index, example in enumerate(examples) if limit is None or index < limit)


def score(
    config: ScoreConfig, *, data: DataSource | None = None, reward: RewardSources | None = None
) -> Iterator[dict[str, float | None]]:
    """`{"reward": x}` for each row with a completion, or `{"chosen": x, "rejected": y}` for each pair."""
    from rlhf.data.example import Example, Message, text_of
    from rlhf.data.intake import read_replies
    from rlhf.rewards.base import NoTokens
    from rlhf.rewards.mix import RewardMix
    from rlhf.types import Completion, Trajectory

    rewards = RewardMix(config.reward if reward is None else reward, config)
    table = read_replies(config, data)
    rewards.check(table)
    tokenizer = None
    if config.model:
        from rlhf.model.loading import Pretrained

        tokenizer = Pretrained(config.model, config.trust_remote_code).tokenizer()

    def as_trajectory(example: Example, reply: list[Message]) -> Trajectory:
        tokens = tokenizer.encode(text_of(reply), add_special_tokens=False) if tokenizer else NoTokens()
        return Trajectory(example, [Completion([], tokens, finished=True)], reply)

    for batch in batched(table, 256):
        scored = iter(rewards.score([as_trajectory(each, reply) for each in batch for reply in each.replies]))
        for example in batch:
            names = ("chosen", "rejected") if len(example.replies) == 2 else ("reward",)
            yield {name: next(scored).reward for name in names}
