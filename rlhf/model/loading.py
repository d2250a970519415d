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
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from classic.runtime.errors import UserError, first_line

ModelSource: TypeAlias = str | PreTrainedModel | PeftModel

transformers.logging.disable_progress_bar()


def locate(name: str) -> str:
    """The folder or Hub id that `from_pretrained` should be given."""
    if not name:
        raise UserError("Give --model: a Hub id, a model folder, an adapter folder or a run folder.")
    path = Path(name).expanduser()
    if (path / "model").is_dir() and (path / "metrics.jsonl").exists():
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
        base = _adapter_base(place)
        if base and not (Path(place) / "tokenizer_config.json").exists():
            return load_tokenizer(base)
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
        base = _adapter_base(place)
        return load_config(base) if base else AutoConfig.from_pretrained(place, trust_remote_code=False)


def load_model(
    source: ModelSource, auto_class: Any, dtype: torch.dtype, *, new_head: bool = False, **options: Any
) -> PreTrainedModel:
    """A frozen model in evaluation mode, with any adapter merged in. An object is copied, not changed."""
    if not isinstance(source, str):
        model = copy.deepcopy(source)
    else:
        place = locate(source)
        with _explained(source):
            if base := _adapter_base(place):
                model = load_model(base, auto_class, torch.float32, new_head=new_head, **options)
                model = PeftModel.from_pretrained(model, place)
            else:
                model = _from_pretrained(place, auto_class, dtype, new_head, options)
    if isinstance(model, PeftModel):
        model = model.float().merge_and_unload()  # in bf16, small updates would round away
    for parameter in model.parameters():
        # Not `model.to`: that would also round buffers, such as the rotary frequencies.
        parameter.data = parameter.data.to(dtype)
    return model.eval().requires_grad_(False)


def _from_pretrained(
    place: str, auto_class: Any, dtype: torch.dtype, new_head: bool, options: dict[str, Any]
) -> PreTrainedModel:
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


def _adapter_base(place: str) -> str | None:
    file = find_adapter_config_file(place)
    return json.loads(Path(file).read_bytes())["base_model_name_or_path"] if file else None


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
        raise UserError(
            f"Cannot load the model {name!r}: {first_line(error)}\n"
            "Check the name and your connection, or give a local folder."
        ) from error
