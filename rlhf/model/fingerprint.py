"""A model by its content, so that a moved one can be told from a changed one."""

import zlib
from pathlib import Path

import torch

from rlhf.model.loading import Pretrained

_CHUNK = 2**24
_WEIGHT_FILES = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin")


def fingerprint(pretrained: Pretrained) -> str:
    """Of the weights as they are stored, and so the same on any device. Call it once they have been loaded."""
    checksum = 0
    if not isinstance(pretrained.source, str):
        for tensor in pretrained.source.state_dict().values():
            checksum = zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
        return f"{checksum:08x}"
    settings = pretrained.find_file("adapter_config.json") or pretrained.find_file("config.json") or Path()
    for weights in next(filter(None, (sorted(settings.parent.glob(name)) for name in _WEIGHT_FILES)), []):
        with weights.open("rb") as file:
            while chunk := file.read(_CHUNK):
                checksum = zlib.crc32(chunk, checksum)
    if base := pretrained.adapted_base:
        return f"{checksum:08x} on {fingerprint(base)}"
    return f"{zlib.crc32(settings.read_bytes(), checksum):08x}"
