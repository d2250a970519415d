"""A model by its content, so that a moved one can be told from a changed one."""

import zlib
from pathlib import Path

import torch

from classic.runtime.system.files import checksum
from rlhf.model.loading import Pretrained

_WEIGHT_FILES = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin")


def fingerprint(pretrained: Pretrained) -> str:
    """Of the weights as they are stored, and so the same on any device. Call it once they have been loaded."""
    total = 0
    if not isinstance(pretrained.source, str):
        for tensor in pretrained.source.state_dict().values():
            total = zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, total)
        return f"{total:08x}"
    settings = pretrained.find_file("adapter_config.json") or pretrained.find_file("config.json") or Path()
    for weights in next(filter(None, (sorted(settings.parent.glob(name)) for name in _WEIGHT_FILES)), []):
        total = checksum(weights, total)
    if base := pretrained.adapted_base:
        return f"{total:08x} on {fingerprint(base)}"
    return f"{checksum(settings, total):08x}"
