"""Choices that follow from the machine: the dtype, and how much fits in memory at once.

They rest on total memory, never on what is free, so that a run repeats exactly.
"""

import os
from collections.abc import Sequence

import psutil
import torch

from rlhf.model.layers import linear_layers, weight_and_bias
from rlhf.model.network import Network

_GB = 2**30


def choose_dtype(requested: str, device: torch.device) -> torch.dtype:
    """bf16 on GPUs that have it. fp32 elsewhere, where the sampler and the trainer then agree exactly."""
    if requested != "auto":
        return getattr(torch, requested)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def spare_bytes(networks: Sequence[Network]) -> int:
    """This process's memory, less weights, gradients, Adam's moments and a reference or inference copy."""
    device = networks[0].device
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    weights = (weight for network in networks for weight in network.model.parameters())
    return max(total - sum(each.nbytes * (6 if each.requires_grad else 2) for each in weights), _GB)


def micro_batch_budget(networks: Sequence[Network], longest: int, *, checkpointing: bool = False) -> int:
    """Tokens a micro-batch that goes through all these networks, where the longest sequence has `longest`."""
    per_token = sum(_bytes_a_token(network, checkpointing) for network in networks)
    # Past these sizes products get no faster, but long prompts need room for several continuations.
    enough = 16384 if networks[0].device.type == "cuda" else 768 // len(networks)
    return max(1, min(max(enough, 2 * longest), int(spare_bytes(networks) / 2 / per_token)))


def _bytes_a_token(network: Network, checkpointing: bool) -> float:
    config = network.model.config.get_text_config()
    # What is kept for the backward pass is close to 1.3 times the products' inputs and outputs.
    floats = 1.3 * sum(sum(weight_and_bias(layer)[0].shape) for layer in linear_layers(network.model.base_model))
    if checkpointing:
        floats = floats / config.num_hidden_layers + config.num_hidden_layers * config.hidden_size
    logits = 16 * config.vocab_size if not network.packed and network.model.can_generate() else 0
    return floats * (4 if network.dtype == torch.float32 else 3) + logits


def kv_budget(network: Network) -> int:
    """Bytes for the keys and values of a rollout."""
    half = spare_bytes([network]) // 2
    return half if network.device.type == "cuda" else min(half, 3 * _GB // 2)
