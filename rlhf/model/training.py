"""Get a loaded model ready to run and to train, in full or with LoRA, and write it out again."""

import warnings
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig, PreTrainedModel

from classic.runtime.errors import UserError
from classic.runtime.seeding import seeded
from classic.runtime.terminal import say
from rlhf.cluster import Cluster
from rlhf.config import TrainConfig
from rlhf.model.layers import linear_layers, use_fast_products
from rlhf.model.network import Network
from rlhf.model.parity import Measure, choose_attention, choose_path
from rlhf.model.sharding import ShardedNetwork


def storage_dtype(config: TrainConfig, dtype: torch.dtype) -> torch.dtype:
    """Weights that are trained stay in fp32, since bf16 would round small updates away."""
    return dtype if config.lora_rank else torch.float32


def prepare(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, measure: Measure = Network.logprobs
) -> Network:
    """Put a model on its device and on the fastest path that gives the right numbers, and say which."""
    network = Network(model.to(device), dtype)
    use_fast_products(model)
    obstacle = choose_path(network, measure)
    path = f"the stock path, as {obstacle}" if obstacle else "the fast path"
    name = model.name_or_path or type(model).__name__
    say(f"{name} runs on {device.type} in {str(dtype).removeprefix('torch.')}, on {path}.")
    if device.type == "cuda" and network.packed and (obstacle := choose_attention(network)):
        say(f"Attention runs without FlexAttention, and so more slowly: {obstacle}.")
    return network


def make_trainable(network: Network, config: TrainConfig) -> None:
    """Unfreeze every weight, or add LoRA to the trunk's linear layers."""
    model = network.model
    if config.lora_rank == 0:
        model.requires_grad_(True)
    else:
        layers = set(linear_layers(model.base_model))
        # A Mamba mixer hands this weight straight to its kernel, which would skip an adapter.
        layers -= {getattr(each, "out_proj", None) for each in model.modules() if hasattr(each, "conv1d")}
        targets = [name for name, module in model.named_modules() if module in layers]
        lora = LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=targets)
        with seeded(config.seed), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it by itself for GPT-2
            network.adapted = get_peft_model(model, lora).eval()
        use_fast_products(model)


def spread_over(cluster: Cluster, network: Network) -> Network:
    """The network that the processes compute with: sharded if that was asked for, and else the same one."""
    if not cluster.shards:
        return network
    if cluster.size == 1:
        raise UserError("FSDP has only one process to shard over. Start several, as with torchrun, or leave it off.")
    return ShardedNetwork.of(network, cluster.mesh)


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
