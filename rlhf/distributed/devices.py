"""Where a command runs and in what precision. The trainers and the recipes all ask here."""

import os
import shutil
from functools import cache

import torch

from classic.runtime.errors import UserError
from classic.runtime.kernels.matmul import HAS_FAST_BF16
from classic.runtime.logging.terminal import say
from classic.runtime.run.resuming import earlier_record
from rlhf.config import ModelConfig

_DRIVER = "torch needs NVIDIA driver 580 or later. If `nvidia-smi` shows an older one, update it."
_LAUNCHED_IN = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(config: ModelConfig) -> str:
    """The type of device. Only CUDA is taken unasked, since other accelerators are untried."""
    wanted: str = config.device
    if wanted == "auto":
        # `accelerate launch --cpu` sets this.
        if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes", "y", "t", "on"):
            return "cpu"
        if not torch.cuda.is_available():
            _explain_unused_gpu()
            return "cpu"
        wanted = "cuda"
    if not torch.get_device_module(wanted).is_available():
        advice = f" {_DRIVER}" if wanted == "cuda" else ""
        raise UserError(f"--device is {wanted}, but torch {torch.__version__} finds no such device.{advice}")
    if wanted == "cuda" and not torch.version.hip:
        _check_gpu_is_supported()
    return wanted


@cache
def _explain_unused_gpu() -> None:
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        say(
            f"This machine has an NVIDIA driver, but torch {torch.__version__} finds no GPU, so this runs on the CPU. "
            f"{_DRIVER}"
        )
    elif torch.backends.mps.is_available():
        say("This runs on the CPU. `--device mps` tries Apple's GPU, which is untested.")


def _check_gpu_is_supported() -> None:
    major, minor = torch.cuda.get_device_capability()
    built_for = [int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list()]
    if 10 * major + minor < min(built_for, default=0):
        raise UserError(
            f"torch {torch.__version__} has no kernels for this GPU, of compute capability {major}.{minor}. "
            "It needs a T4, an RTX 20 or a later GPU. Add --device cpu."
        )


def choose_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    """A resumed run's own precision, or else the one asked for, or else the device's fastest."""
    if recorded := earlier_record(config).get("setup", {}).get("dtype"):
        return getattr(torch, recorded)
    launched_in = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    elif launched_in == "no":
        dtype = fastest_dtype(device)
    elif not (dtype := _LAUNCHED_IN.get(launched_in)):
        raise UserError(f"Accelerate's mixed_precision is {launched_in}, which is not supported. Use bf16, fp16 or no.")
    if dtype == torch.bfloat16 and device.type == "cuda" and fastest_dtype(device) != dtype:
        raise UserError("This GPU has no bfloat16. Use --dtype float16 or --dtype float32.")
    return dtype


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.bfloat16 if device.type == "cpu" and HAS_FAST_BF16 else torch.float32
    # Tensor cores came with compute capability 7, for fp16, and took on bf16 with 8.
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
