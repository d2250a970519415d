"""From a Hub id, a model folder, an adapter folder, a run folder or an object, to a plain model."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel, load_peft_weights
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, find_adapter_config_file

from classic.runtime.config import read_record, settings_as_used
from classic.runtime.errors import UserError, first_line
from rlhf.model import adapters, score_head

type ModelSource = str | PreTrainedModel | PeftModel
RECORD = "training_record.json"

transformers.logging.disable_progress_bar()


class CannotLoad(UserError):
    """A name that leads to no model."""


def locate(name: str) -> str:
    """The folder or Hub id that `from_pretrained` should be given."""
    if not name:
        raise UserError("Give --model: a Hub id, a model folder, an adapter folder or a run folder.")
    path = Path(name).expanduser()
    if (path / "model").is_dir() and (path / "summary.json").exists():
        return str(path / "model")
    if (path / "metrics.jsonl").exists():
        raise UserError(f"The run in {name} has not finished, so it has no model yet. Finish it with --resume.")
    if path.is_file() or (name.startswith((".", "/", "~")) and not path.exists()):
        raise UserError(f"There is no model folder at {name}.")
    return str(path) if path.exists() else name


@dataclass(frozen=True)
class Pretrained:
    """A model that can be looked at before its weights are loaded."""

    source: ModelSource
    trust_remote_code: bool = False

    @cached_property
    def config(self) -> transformers.PretrainedConfig:
        if not isinstance(self.source, str):
            return self.source.config
        with self._explained():
            if not self._adapter:
                return AutoConfig.from_pretrained(self._place, trust_remote_code=self.trust_remote_code)
            config = self._base.config
            if self._brings_its_head:
                config.num_labels = 1  # an adapter does not record its head's size, and this is a reward model's
            return config

    @cached_property
    def run_folder(self) -> Path | None:
        """The run that made it, if it is that folder or the export inside it."""
        if not isinstance(self.source, str) or not self.source:
            return None
        path = Path(self.source).expanduser()
        folder = path.parent if path.name == "model" and not (path / "model").is_dir() else path
        return (
            folder if (folder / "config.json").is_file() and "command" in read_record(folder / "config.json") else None
        )

    @cached_property
    def training_record(self) -> dict[str, Any]:
        """What our export says of its prompts and their format. For an older one, its run's config.json."""
        if not isinstance(self.source, str):
            return replace(self, source=self.source.name_or_path).training_record if self.source.name_or_path else {}
        if file := self.find_file(RECORD):
            return read_record(file)
        if self.run_folder and (self.run_folder / "summary.json").exists():
            return read_record(self.run_folder / "config.json")
        return self.adapted_base.training_record if self.find_file("adapter_config.json") and self.adapted_base else {}

    @property
    def adapted_base(self) -> "Pretrained | None":
        return self._base if isinstance(self.source, str) and self._adapter else None

    def find_file(self, name: str) -> Path | None:
        """In its folder or its Hub repository. What is wrong with the model's name is told when it is loaded."""
        with suppress(OSError, ValueError):
            if found := cached_file(self._place, name, _raise_exceptions_for_missing_entries=False):
                return Path(found)
        return None

    @property
    def start(self) -> "Pretrained | None":
        """The model that a run began with. A relative path is from wherever it was launched, likely above it."""
        if not self.run_folder or not (
            name := settings_as_used(read_record(self.run_folder / "config.json")).get("model")
        ):
            return None
        run = self.run_folder.resolve()
        nearby = (folder / name for folder in run.parents if folder / name != run)
        return replace(self, source=next((str(each) for each in nearby if (each / "config.json").is_file()), name))

    @cached_property
    def is_classifier(self) -> bool:
        """Whether it comes with a trained head for scoring sequences."""
        if not isinstance(self.source, str):
            return any("ForSequenceClassification" in type(each).__name__ for each in self.source.modules())
        if self._adapter:
            return self._adapter.get("task_type") == "SEQ_CLS" or self._base.is_classifier
        return any("ForSequenceClassification" in name for name in self.config.architectures or ())

    @property
    def is_reward_model(self) -> bool:
        return self.is_classifier and self.config.num_labels == 1

    @property
    def is_encoder(self) -> bool:
        return type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False)

    @property
    def is_our_export(self) -> bool:
        """By the tag on its model card."""
        card = Path(self.config.name_or_path, "README.md")
        return card.is_file() and b"tandem-rl" in card.read_bytes()

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if not isinstance(self.source, str):
            if not self.source.name_or_path:
                raise UserError("This model object has no folder to read a tokenizer from. Pass `tokenizer=` too.")
            return replace(self, source=self.source.name_or_path).tokenizer()
        with self._explained():
            if self._adapter and not self.find_file("tokenizer_config.json"):
                return self._base.tokenizer()
            tokenizer = AutoTokenizer.from_pretrained(self._place, trust_remote_code=self.trust_remote_code)
        # Given a folder with no tokenizer, transformers makes up an empty one.
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise UserError(f"{self.source} has no tokenizer. Save one there with `tokenizer.save_pretrained`.")
        return tokenizer

    def load(self, auto_class: Any, dtype: torch.dtype, *, new_head: bool = False) -> PreTrainedModel:
        """A frozen model in evaluation mode, with any adapter merged in. An object is copied, not changed.

        With `new_head`, it is the source's trunk under an untrained head with one output. Weights are never
        rounded: a `dtype` of bf16 is granted only to those that were saved in it.
        """
        source, config = self.source, self.config
        if getattr(config, "quantization_config", None):
            advice = "Give the unquantised model."
            if isinstance(source, str) and self._adapter:
                advice = (
                    f"The adapter's base, {self._base.source}, is one. In the adapter's adapter_config.json, "
                    "set base_model_name_or_path to the unquantised model."
                )
            raise UserError(f"Quantised checkpoints cannot be trained or scored with. {advice}")
        if self.is_encoder and auto_class is AutoModelForCausalLM:
            raise UserError(
                f"A {config.model_type} encoder cannot write text. --model should be a causal language model."
            )
        if (config.dtype if isinstance(source, str) else source.dtype) != dtype:
            dtype = torch.float32
        if not isinstance(source, str):
            model = copy.deepcopy(source)
        else:
            with self._explained():
                if self._adapter:
                    model = self._with_adapter()
                elif new_head and score_head.needs_generic_class(config) and not self.is_classifier:
                    model = self._from_pretrained(AutoModelForCausalLM, dtype, new_head=False)
                else:
                    model, new_head = self._from_pretrained(auto_class, dtype, new_head), False
        if isinstance(model, PeftModel):
            model, dtype = adapters.merge(model), torch.float32
        if new_head:
            model = self._under_new_head(model, auto_class)
        elif auto_class is AutoModelForCausalLM and not model.can_generate():
            raise UserError(f"A {type(model).__name__} cannot write text. --model should be a causal language model.")
        for parameter in model.parameters():
            # Not `model.to`: that would also round buffers, such as the rotary frequencies.
            parameter.data = parameter.data.to(dtype).contiguous()
        return model.eval().requires_grad_(False)

    def _from_pretrained(self, auto_class: Any, dtype: torch.dtype, new_head: bool) -> PreTrainedModel:
        place = self._place
        if auto_class is AutoModelForCausalLM and self.is_classifier:
            raise UserError(f"{place} is a reward model or classifier. --model should be a causal language model.")
        options = {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True} if new_head else {}
        if auto_class is AutoModelForSequenceClassification and score_head.needs_generic_class(self.config):
            auto_class = score_head.generic_class(self.config)
        with _quiet():
            model, report = auto_class.from_pretrained(
                place, dtype=dtype, trust_remote_code=self.trust_remote_code, output_loading_info=True, **options
            )
        trunk = f"{model.base_model_prefix}."
        absent = report["missing_keys"]
        if missing := [key for key in absent if not new_head or (key.startswith(trunk) and "pooler" not in key)]:
            raise UserError(
                f"{place} is not a trained {type(model).__name__}: it has no weights for {min(missing)}, "
                "which would be left random."
            )
        return model

    def _with_adapter(self) -> PeftModel:
        weights = load_peft_weights(self._place, device="cpu")
        auto_class = AutoModelForSequenceClassification if self.is_classifier else AutoModelForCausalLM
        if not self.is_classifier and any(".language_model." in key for key in weights):
            auto_class = AutoModelForImageTextToText  # It was made on the model with its vision tower.
        base = self._base.load(auto_class, torch.float32, new_head=self._brings_its_head)
        return adapters.attach(base, self._place, weights)

    def _under_new_head(self, model: PreTrainedModel, auto_class: Any) -> PreTrainedModel:
        config = copy.deepcopy(model.config)
        config.num_labels, config.problem_type = 1, None
        if score_head.needs_generic_class(config):
            headed = score_head.generic_class(config)(config)
        else:
            headed = auto_class.from_config(config, trust_remote_code=self.trust_remote_code)
        trunk = model.get_decoder() if model.base_model is model else model.base_model
        headed.base_model.load_state_dict(trunk.state_dict())
        return headed

    @cached_property
    def _place(self) -> str:
        return locate(str(self.source))

    @cached_property
    def _adapter(self) -> dict[str, Any]:
        """The settings of the adapter that it is, or none."""
        with self._explained():
            file = find_adapter_config_file(self._place)
            return json.loads(Path(file).read_bytes()) if file else {}

    @cached_property
    def _base(self) -> "Pretrained":
        return replace(self, source=self._adapter["base_model_name_or_path"])

    @property
    def _brings_its_head(self) -> bool:
        return self.is_classifier and not self._base.is_classifier

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the Hub client, safetensors and tokenizers each raise their own kinds
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"{self.source} needs Python code of its own to load. If you have read it and trust it, "
                    "add --trust-remote-code."
                ) from error
            message = f"Cannot load the model {self.source!r}: {first_line(error)}"
            if isinstance(error, OSError) and not Path(str(self.source)).expanduser().exists():
                message += "\nCheck the name and your connection, or give a local folder."
            raise CannotLoad(message) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back transformers' table of missing weights, since the caller acts on it."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
