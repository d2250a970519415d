"""LoRA for training. PEFT builds the adapters and switches them off."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from classic.runtime.logging.terminal import say
from classic.runtime.system.seeding import seeded
from rlhf.config import TrainConfig


def add_lora(model: PreTrainedModel, config: TrainConfig) -> PeftModel:
    """To every linear layer of the trunk, of whatever subclass. PEFT's "all-linear" would take in score heads too."""
    layers = {module for module in model.base_model.modules() if isinstance(module, nn.Linear | Conv1D)}
    # A Mamba mixer hands this weight straight to its kernel, which would skip an adapter.
    layers -= {getattr(each, "out_proj", None) for each in model.modules() if hasattr(each, "conv1d")}
    targets = [name for name, module in model.named_modules() if module in layers]
    if any("expert" in name or "moe" in name for name, weight in model.named_parameters() if weight.ndim == 3):
        say("LoRA does not reach this model's experts, which stay frozen. --lora-rank 0 trains them too.")
    lora = LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=targets)
    with seeded(config.seed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it by itself for GPT-2.
        return get_peft_model(model, lora).eval()


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for layer in layers:
            layer.enable_adapters(False)
        for weight in trained:  # PEFT has frozen them too, which FSDP does not expect.
            weight.requires_grad_(True)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


@contextmanager
def adapters_zeroed(model: nn.Module) -> Iterator[None]:
    """As they were before training. Unlike `adapters_off`, this also holds for copies, such as the sampler's."""
    ups = [weight.detach() for name, weight in model.named_parameters() if "lora_B" in name]
    trained = [weight.clone() for weight in ups]
    try:
        for weight in ups:
            weight.zero_()
        yield
    finally:
        for weight, kept in zip(ups, trained, strict=True):
            weight.copy_(kept)
