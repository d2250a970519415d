"""Choices that follow from the machine: the dtype, and how much fits in memory at once.

They rest on total memory, never on what is free, so that a run repeats exactly.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from rlhf.model.network import Network

_GB = 2**30
_CONTAINER_LIMITS = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]


def choose_dtype(requested: str, device: torch.device) -> torch.dtype:
    """bf16 on GPUs that have it. fp32 elsewhere, where the sampler and the trainer then agree exactly."""
    if requested != "auto":
        return getattr(torch, requested)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def total_bytes(device: torch.device) -> int:
    """This process's share of the device's memory, or of its container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    total = min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def spare_bytes(networks: Sequence[Network]) -> int:
    """What is left beside weights, gradients, Adam's moments and a reference or inference copy."""
    held = sum(network.footprint.held for network in networks)
    return max(total_bytes(networks[0].device) - held, _GB)


def tokens_that_fit(networks: Sequence[Network]) -> int:
    """In a micro-batch that goes through each of these networks and back, with half the spare memory to spare."""
    return int(spare_bytes(networks) / 2 / max(map(_bytes_a_token, networks)))


def micro_batch_budget(networks: Sequence[Network], longest_prompt: int) -> int:
    """Tokens a micro-batch."""
    # Past these sizes products get no faster. But each micro-batch computes its prompt again, so a long one needs more.
    # A second network's weights and moments leave a CPU less room for activations.
    enough = 16384 if networks[0].device.type == "cuda" else 512 // len(networks)
    return max(1, min(longest_prompt + max(enough, longest_prompt), tokens_that_fit(networks)))


def _bytes_a_token(network: Network) -> float:
    config = network.model.config.get_text_config()
    # What is kept for the backward pass is close to 1.3 times the products' inputs and outputs.
    floats = 1.3 * network.footprint.widths
    if network.recomputes:
        floats = floats / config.num_hidden_layers + config.num_hidden_layers * config.hidden_size
    logits = 16 * config.vocab_size if not network.packed and network.model.can_generate() else 0
    return floats * (4 if network.dtype == torch.float32 else 3) + logits


def kv_budget(network: Network) -> int:
    """Bytes for the keys and values of a rollout."""
    half = spare_bytes([network]) // 2
    return half if network.device.type == "cuda" else min(half, 3 * _GB // 2)
