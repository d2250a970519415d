"""Get a loaded model ready to run and to train, in full or with LoRA, and write it out again."""

import shutil
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from classic.runtime.errors import UserError, first_line
from classic.runtime.logging.terminal import say
from rlhf.config import TrainConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.attention import flex
from rlhf.model.kernels.layers import narrow_weights
from rlhf.model.kernels.precision import dtype_name, keep_rounded_copies
from rlhf.model.lora import add_lora
from rlhf.model.memory import is_out_of_memory
from rlhf.model.network import Network
from rlhf.model.parity import PROBE_TEXT, Measure, choose_path, flex_obstacle, probe_of
from rlhf.model.sharding import ShardedNetwork
from rlhf.types import Continuation

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def storage_dtype(config: TrainConfig | None, dtype: torch.dtype) -> torch.dtype:
    """Weights that are trained stay in fp32, since bf16 would round small updates away."""
    return torch.float32 if config and not config.lora_rank else dtype


def prepare(
    model: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    measure: Measure = Network.logprobs,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    trained_by: TrainConfig | None = None,
) -> Network:
    """Put a model on its device and on the fastest path that gives the right numbers, and say which."""
    adapted = add_lora(model, trained_by) if trained_by and trained_by.lora_rank else None
    if trained_by and not adapted:
        model.requires_grad_(True)
    network = Network(model.to(device), dtype, adapted=adapted)
    for weight in model.parameters():
        if weight.ndim < 2:  # Norms work in fp32.
            weight.data = weight.data.float()
    keep_rounded_copies(model.parameters())
    probe = probe_of(tokenizer.encode(PROBE_TEXT) if tokenizer else list(range(3, 14)))
    obstacle = choose_path(network, probe, measure)
    name = model.name_or_path or type(model).__name__
    if dtype != torch.float32 and (failure := _half_precision_failure(network, probe, measure)):
        say(f"{name} cannot run in {dtype_name(dtype)}: {failure}.")
        network.dtype = torch.float32
        model.float()
    path = f"the stock path, as {obstacle}" if obstacle else "the fast path"
    say(f"{name} runs on {device.type} in {dtype_name(network.dtype)}, on {path}.")
    if trained_by and network.packed and flex.is_available(device):  # Only training repays the compilation.
        obstacle = flex_obstacle(network.attention_shapes, network.dtype, device)
        network.attends_in_blocks = not obstacle
        if obstacle:
            say(f"Attention runs without FlexAttention, and so more slowly: {obstacle}.")
    return network


@torch.no_grad()
def _half_precision_failure(network: Network, probe: list[Continuation], measure: Measure) -> str | None:
    """Some models have activations beyond fp16's 65,504, and some have layers that fail under autocast."""
    try:
        return None if measure(network, probe).isfinite().all() else "its activations overflow"
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)


def make_read_only(network: Network, *, sharded: bool = False) -> Network:
    """Freeze a network, and store its weights no more exactly than its matmuls read them."""
    network.model.requires_grad_(False)
    if network.packed and not sharded:  # Other layers may read weights directly, as FSDP does.
        narrow_weights(network.model.base_model, network.dtype)
        keep_rounded_copies(network.model.parameters())
    return network


def shard(distributed: Distributed, network: Network) -> Network:
    """The network that the processes compute with: sharded if that was asked for, and else the same one."""
    if not distributed.shards:
        return network
    if distributed.size == 1:
        raise UserError("FSDP has only one process to shard over. Start several, as with torchrun, or leave it off.")
    return ShardedNetwork.of(network, distributed.mesh)


def export_model(network: Network, folder: Path) -> None:
    """Write fp32 weights that plain `from_pretrained` loads, with LoRA merged."""
    model = network.model.to("cpu", torch.float32)
    if network.adapted:
        model = network.adapted.merge_and_unload()
    # Some published checkpoints carry sampling settings that transformers loads but refuses to save.
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder)
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")
    if model.name_or_path and hasattr(model.config, "vision_config"):  # AutoProcessor needs these.
        for name in _PROCESSOR_FILES:
            if file := cached_file(model.name_or_path, name, _raise_exceptions_for_missing_entries=False):
                shutil.copyfile(file, folder / name)
