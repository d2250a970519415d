"""Other people's PEFT adapters, merged into their base so that the result computes what PEFT computes."""

import warnings

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from classic.runtime.errors import UserError

_EMBEDDINGS = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings")


def attach(base: PreTrainedModel, place: str, weights: dict[str, Tensor]) -> PeftModel:
    """PEFT only warns when an adapter does not fit its base, and then runs the base alone."""
    sizes = [len(weight) for key, weight in weights.items() if _is_whole_embedding(key)]
    if sizes and max(sizes) != base.get_input_embeddings().num_embeddings:  # It was trained with added tokens.
        base.resize_token_embeddings(max(sizes), mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = PeftModel.from_pretrained(base, place)
        report = model.load_adapter(place, "default")
    # PEFT reports these even when they fit: a resized embedding's spare copies, and a tied output layer's tokens.
    reported = [*report.missing_keys, *report.unexpected_keys]
    if strays := [key for key in reported if not _is_whole_embedding(key) and "lm_head.token_adapter" not in key]:
        raise UserError(
            f"The adapter {place} does not fit {base.name_or_path}, as loaded by {type(base).__name__}: "
            f"only one of them has {min(strays)}."
        )
    return model


def _is_whole_embedding(key: str) -> bool:
    return key.endswith(".weight") and "lora_" not in key and not set(key.split(".")).isdisjoint(_EMBEDDINGS)


@torch.no_grad()
def merge(adapted: PeftModel) -> PreTrainedModel:
    """In fp32. The logits are compared before and after, as not every kind of adapter survives merging."""
    config = adapted.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        kind = config.peft_type.value.lower().replace("_", " ")
        raise UserError(f"This {kind} adapter cannot be merged into a model's weights. Give its base model instead.")
    adapted.float().eval()
    probe = torch.arange(3, 11, device=adapted.device)[None]
    expected = adapted(input_ids=probe).logits
    _untie(adapted)
    with warnings.catch_warnings(action="ignore"):  # They are about tied weights, which are seen to here.
        model = adapted.merge_and_unload()
    _tie_if_still_equal(model)
    if not torch.allclose(model(input_ids=probe).logits, expected, rtol=1e-2, atol=1e-2):
        raise UserError("Merging this adapter into its base changes the model's output, so it cannot be used.")
    return model


def _untie(model: nn.Module) -> None:
    """An update to the output layer would otherwise be merged into the input embeddings as well."""
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                setattr(module, name, nn.Parameter(weight.clone(), requires_grad=False))
            seen.add(weight.data_ptr())


def _tie_if_still_equal(model: PreTrainedModel) -> None:
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if outputs is None:
        return
    tied = torch.equal(inputs.weight, outputs.weight)
    if tied:
        outputs.weight = inputs.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
