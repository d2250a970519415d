"""Choices that follow from the machine: how much fits in memory at once.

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


def has_room_for_a_copy(network: Network) -> bool:
    """Whether the sampler can have its own copy of the weights, with a fifth of the memory left for all else."""
    return network.footprint.held < 0.8 * total_bytes(network.device)


def tokens_that_fit(networks: Sequence[Network]) -> int:
    """In a micro-batch that goes through each of these networks and back, with half the spare memory to spare."""
    return int(spare_bytes(networks) / 2 / max(map(_bytes_per_token, networks)))


def micro_batch_budget(networks: Sequence[Network], shared_prefix: int) -> int:
    """Tokens per micro-batch. Each computes a shared prefix again, so a long one calls for larger micro-batches."""
    # Past these sizes matmuls get no faster, and activations fall out of a CPU's cache.
    # A second network's weights and moments leave a CPU less room for activations.
    enough = 16384 if networks[0].device.type == "cuda" else 2048 // networks[0].dtype.itemsize // len(networks)
    return max(1, min(shared_prefix + max(enough, 3 * shared_prefix), tokens_that_fit(networks)))


def _bytes_per_token(network: Network) -> float:
    config = network.model.config.get_text_config()
    # What is kept for the backward pass is close to 1.3 times the matmuls' inputs and outputs.
    floats = 1.3 * network.footprint.widths
    if network.recomputes:
        floats = floats / config.num_hidden_layers + config.num_hidden_layers * config.hidden_size
    logits = 16 * config.vocab_size if not network.packed and network.model.can_generate() else 0
    return floats * (4 if network.dtype == torch.float32 else 3) + logits


def kv_budget(network: Network) -> int:
    """Bytes for the keys and values of a rollout."""
    half = spare_bytes([network]) // 2
    # A CPU shares its memory with everything else on the machine.
    return half if network.device.type == "cuda" else min(half, total_bytes(network.device) // 6)
