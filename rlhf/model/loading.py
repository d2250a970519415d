"""From a Hub id, a model folder, an adapter folder, a run folder or an object, to a plain model."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from peft import PeftModel
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, find_adapter_config_file

from classic.runtime.errors import UserError, first_line

ModelSource: TypeAlias = str | PreTrainedModel | PeftModel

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


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    name = source if isinstance(source, str) else source.name_or_path
    if not name and not isinstance(source, str):
        raise UserError("This model object has no folder to read a tokenizer from. Pass `tokenizer=` too.")
    place = locate(name)
    with _explained(name):
        adapter = _adapter_settings(place)
        if adapter and not cached_file(place, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False):
            return load_tokenizer(adapter["base_model_name_or_path"])
        tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    # Given a folder with no tokenizer, transformers makes up an empty one.
    if not tokenizer.encode("a 1", add_special_tokens=False):
        raise UserError(f"{name} has no tokenizer. Save one there with `tokenizer.save_pretrained`.")
    return tokenizer


def load_config(source: ModelSource) -> transformers.PretrainedConfig:
    if not isinstance(source, str):
        return source.config
    place = locate(source)
    with _explained(source):
        if not (adapter := _adapter_settings(place)):
            return AutoConfig.from_pretrained(place, trust_remote_code=False)
        base = adapter["base_model_name_or_path"]
        config = load_config(base)
        if is_classifier(place) and not is_classifier(base):
            config.num_labels = 1  # an adapter does not record its head's size, and this is a reward model's
        return config


def is_classifier(source: ModelSource) -> bool:
    """Whether it comes with a trained head for scoring sequences."""
    if not isinstance(source, str):
        return any("ForSequenceClassification" in type(each).__name__ for each in source.modules())
    if adapter := _adapter_settings(locate(source)):
        return adapter.get("task_type") == "SEQ_CLS" or is_classifier(adapter["base_model_name_or_path"])
    return any("ForSequenceClassification" in name for name in load_config(source).architectures or ())


def load_model(source: ModelSource, auto_class: Any, dtype: torch.dtype, *, new_head: bool = False) -> PreTrainedModel:
    """A frozen model in evaluation mode, with any adapter merged in. An object is copied, not changed.

    With `new_head`, it is the source's trunk under an untrained head with one output. Weights are never
    rounded: a `dtype` of bf16 is granted only to those that were saved in it.
    """
    described = load_config(source)
    if getattr(described, "quantization_config", None):
        raise UserError("Quantised checkpoints cannot be trained or scored with. Give the unquantised model.")
    is_encoder = type(described) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(described, "is_decoder", False)
    if is_encoder and auto_class is AutoModelForCausalLM:
        raise UserError(
            f"A {described.model_type} encoder cannot write text. --model should be a causal language model."
        )
    if (described.dtype if isinstance(source, str) else source.dtype) != dtype:
        dtype = torch.float32
    if not isinstance(source, str):
        model = copy.deepcopy(source)
    else:
        place = locate(source)
        with _explained(source):
            if adapter := _adapter_settings(place):
                model = _with_adapter(place, adapter)
            else:
                model = _from_pretrained(place, auto_class, dtype, new_head)
                new_head = False
    if isinstance(model, PeftModel):
        model, dtype = model.float().merge_and_unload(), torch.float32
    if new_head:
        model = _under_new_head(model, auto_class)
    elif auto_class is AutoModelForCausalLM and not model.can_generate():
        raise UserError(f"A {type(model).__name__} cannot write text. --model should be a causal language model.")
    for parameter in model.parameters():
        # Not `model.to`: that would also round buffers, such as the rotary frequencies.
        parameter.data = parameter.data.to(dtype)
    return model.eval().requires_grad_(False)


def _from_pretrained(place: str, auto_class: Any, dtype: torch.dtype, new_head: bool) -> PreTrainedModel:
    if auto_class is AutoModelForCausalLM and is_classifier(place):
        raise UserError(f"{place} is a reward model or classifier. --model should be a causal language model.")
    options = {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True} if new_head else {}
    with _quiet():
        model, report = auto_class.from_pretrained(
            place, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options
        )
    trunk = f"{model.base_model_prefix}."
    missing = [key for key in report["missing_keys"] if not new_head or (key.startswith(trunk) and "pooler" not in key)]
    if missing:
        raise UserError(
            f"{place} is not a trained {type(model).__name__}: it has no weights for {min(missing)}, "
            "which would be left random."
        )
    return model


def _with_adapter(place: str, adapter: dict[str, Any]) -> PeftModel:
    base = adapter["base_model_name_or_path"]
    auto_class = AutoModelForSequenceClassification if is_classifier(place) else AutoModelForCausalLM
    brings_its_head = is_classifier(place) and not is_classifier(base)
    return PeftModel.from_pretrained(load_model(base, auto_class, torch.float32, new_head=brings_its_head), place)


def _under_new_head(model: PreTrainedModel, auto_class: Any) -> PreTrainedModel:
    config = copy.deepcopy(model.config)
    config.num_labels, config.problem_type = 1, None
    headed = auto_class.from_config(config)
    headed.base_model.load_state_dict(model.base_model.state_dict())
    return headed


def _adapter_settings(place: str) -> dict[str, Any] | None:
    file = find_adapter_config_file(place)
    return json.loads(Path(file).read_bytes()) if file else None


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back transformers' table of missing weights, since the caller acts on it."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub client, safetensors and tokenizers each raise their own kinds
        raise CannotLoad(
            f"Cannot load the model {name!r}: {first_line(error)}\n"
            "Check the name and your connection, or give a local folder."
        ) from error
