"""A score head for decoders that transformers has no sequence classifier for, such as Granite and LFM2."""

from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

_MODULE = "modeling_score_head"
_SOURCE = """\
import torch
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput
from {module} import {family}


class {name}(GenericForSequenceClassification, {family}):
    def forward(self, input_ids, attention_mask=None, **kwargs):
        states = self.base_model(input_ids, attention_mask=attention_mask).last_hidden_state
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        last = (positions * (input_ids != self.config.pad_token_id)).argmax(1)
        return SequenceClassifierOutput(logits=self.score(states[range(len(states)), last]))
"""


def needs_generic_class(config: PretrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def generic_class(config: PretrainedConfig) -> Any:
    """Put together as transformers puts together its own, such as Llama's."""
    ancestors = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__mro__
    family = next(each for each in ancestors if each.__name__.endswith("PreTrainedModel"))
    name = family.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    attributes = {"__module__": family.__module__, "config_class": type(config)}
    return type(name, (GenericForSequenceClassification, family), attributes)


def write_generic_class(model: PreTrainedModel, folder: Path) -> None:
    """So that stock transformers loads the export, given `trust_remote_code=True`. We need no such trust."""
    name, family = type(model).__name__, type(model).__bases__[1]
    source = _SOURCE.format(module=family.__module__, family=family.__name__, name=name)
    (folder / f"{_MODULE}.py").write_text(source)
    model.config.auto_map = {"AutoModelForSequenceClassification": f"{_MODULE}.{name}"}
    model.config.save_pretrained(folder)
