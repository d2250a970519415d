"""Is the fast path right on this GPU, does it learn, and how fast is it? Needs no download.

make gpu-check                  on a CUDA machine
make gpu-check ARGS=--small     the same logic, small enough for a CPU
"""

import copy
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import tyro
from torch import Tensor
from transformers import PreTrainedModel

import rlhf
from benchmarks.tiny import FAST_FAMILIES, STOP, tiny_model, tiny_tokenizer
from recipes.grpo_gsm8k import GPU as RECIPE
from rlhf.algorithms.grpo import GRPO
from rlhf.distributed.processes import Distributed
from rlhf.model.attention import flex
from rlhf.model.preparing import prepare
from rlhf.rollout.engine.sampler import generate
from rlhf.rollout.engine.store import bytes_per_token
from rlhf.rollout.sampling import Request
from rlhf.types import Continuation

QWEN_05B: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "layer_types": ["full_attention"] * 24,
    "use_sliding_window": False,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
# The largest mean error in a log-prob, and the largest relative error in the gradient.
TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (0.05, 0.15), torch.float16: (0.01, 0.03)}
# Compiling FlexAttention takes most of the time, so only one family does: the one with a window and a soft cap.
COMPILED_FAMILY = "gemma2"


@dataclass(frozen=True)
class Options:
    small: bool = False
    """Shrink everything, and run without a GPU."""


def stock_logprobs(model: PreTrainedModel, continuations: list[Continuation], temperature: float = 1.0) -> Tensor:
    """The oracle: one plain forward pass for each whole sequence."""
    logprobs = []
    for each in continuations:
        tokens = torch.tensor([each.prompt + each.tokens], device=model.device)
        logits = model(tokens).logits[0, len(each.prompt) - 1 : -1] / temperature
        logprobs.append(logits.log_softmax(-1).gather(1, tokens[0, len(each.prompt) :, None])[:, 0])
    return torch.cat(logprobs)


def check_parity(family: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The engine's log-probs, and the pack's with their gradient, against stock transformers in fp32."""
    heads_of_16 = {"hidden_size": 64} | ({"head_dim": 16} if "head_dim" in FAST_FAMILIES[family] else {})
    stock = tiny_model(family, initializer_range=0.07, **heads_of_16).to(device)  # FlexAttention takes none smaller
    compiles = family == COMPILED_FAMILY and dtype != torch.float32
    training = rlhf.SFTConfig(lora_rank=0) if compiles else None
    network = prepare(copy.deepcopy(stock), device, dtype, trained_by=training)
    requests = [Request([1, 5, 6, *range(7, 7 + length)], 12, (length,)) for length in (2, 9, 4)]
    groups = generate(network, requests, 3, 1.0, {STOP}, max_rows=4)
    pairs = [(request, each) for request, group in zip(requests, groups, strict=True) for each in group]
    continuations = [Continuation(request.prompt, each.tokens) for request, each in pairs]
    sampler = torch.tensor([logprob for _, each in pairs for logprob in each.logprobs], device=device)

    expected, packed = stock_logprobs(stock, continuations), network.logprobs(continuations)
    expected_gradient, gradient = (
        torch.cat([each.flatten() for each in torch.autograd.grad(logprobs.sum(), list(model.parameters()))])
        for logprobs, model in ((expected, stock), (packed, network.model))
    )
    gap = max((each - expected).abs().mean().item() for each in (packed, sampler))
    gradient_gap = ((gradient - expected_gradient).norm() / expected_gradient.norm()).item()
    most_gap, most_gradient_gap = TOLERANCES[dtype]
    passed = network.packed and network.dtype == dtype and gap < most_gap and gradient_gap < most_gradient_gap
    passed &= network.attends_in_blocks == (compiles and flex.is_available(device))
    return {"passed": passed, "logprob_gap": gap, "gradient_gap": gradient_gap, "cuda_graphs": network.can_replay}


def check_learning() -> dict[str, Any]:
    """A tiny model must learn, through the public function, to answer in digits."""

    def digits(completions: list[str], **_: Any) -> list[float]:
        return [sum(map(str.isdigit, text)) / 8 for text in completions]

    with tempfile.TemporaryDirectory() as out:
        config = rlhf.GRPOConfig(out=out, steps=25, lr=1e-2, max_new_tokens=8, lora_rank=0, eval_temperature=1.0)
        data = [{"prompt": f"Say {number}"} for number in range(200)]
        summary = rlhf.grpo(config, model=tiny_model(), tokenizer=tiny_tokenizer(), data=data, reward=digits).summary
    before, after = summary["before"]["reward"], summary["after"]["reward"]
    return {"passed": before < 0.3 and after > 0.7, "before": before, "after": after}


def measure_speed(small: bool) -> dict[str, Any]:
    """Time a step of the recipe on a random model of its shape, beside `generate` and the device's own limits."""
    names = ("lora_rank", "lr", "prompts_per_step", "group_size", "max_new_tokens", "kl_coef")
    shrunk: dict[str, Any] = {"prompts_per_step": 2, "max_new_tokens": 8} if small else {}
    config = rlhf.GRPOConfig(**{name: RECIPE[name] for name in names} | shrunk, eval_limit=0)
    distributed = Distributed(config)
    device, dtype = distributed.device, distributed.dtype
    stock = tiny_model("qwen2", **({} if small else QWEN_05B)).to(torch.bfloat16)
    # With this many stop tokens, a random model's replies end after half the limit on average.
    stock.generation_config.eos_token_id = list(range(2 * stock.config.vocab_size // config.max_new_tokens))
    data = [{"prompt": f"{number} " + "word " * 19} for number in range(2 * config.prompts_per_step)]
    trainer = GRPO(
        config, distributed, {"model": stock, "tokenizer": tiny_tokenizer(), "data": data, "reward": _varying}
    )
    network = trainer.network

    first_kl = trainer.train_step().metrics["kl"]  # This step is the warm-up, which compiles and records.
    groups, rollout_seconds = _timed(device, trainer.rollout)
    trainer.sample_groups = lambda: groups  # type: ignore[method-assign]
    metrics, update_seconds = _timed(device, lambda: trainer.train_step().metrics)
    peak = torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else None
    trainer.collector.sampler.stop_keeping()

    lengths = [[len(sample.tokens) for sample in group] for group in groups]
    prompt = groups[0][0].turns[0].prompt
    tokens, longest, weights = sum(map(sum, lengths)), max(map(max, lengths)), stock.num_parameters()
    # Every decode step reads the weights, each running group's prompt, and each running row's own keys and values.
    tokens_read = sum(max(group) * len(prompt) + sum(length**2 / 2 for length in group) for group in lengths)
    token_bytes = bytes_per_token(network.attention_shapes, dtype, device)
    bytes_read = longest * weights * dtype.itemsize + tokens_read * token_bytes
    # The reference's pass, the policy's, and a backward pass that needs no gradient for the frozen weights.
    update_flops = 6 * weights * (tokens + len(groups) * len(prompt))
    flops_per_second, bytes_per_second = _device_limits(device, dtype, 64 if small else 8192)
    generate_seconds = _time_generate(stock.to(device, dtype), [prompt] * sum(map(len, groups)), longest)
    passed = network.packed and network.attends_in_blocks == flex.is_available(device)
    passed &= bool(network.can_replay) == (device.type == "cuda") and first_kl < 1e-6
    return {
        "passed": passed,
        "cuda_graphs": network.can_replay,
        "flex_attention": network.attends_in_blocks,
        "first_kl": first_kl,
        "sampler_gap": metrics["sampler_gap"],
        "step_seconds": rollout_seconds + update_seconds,
        "rollout_against_bandwidth_floor": rollout_seconds / (bytes_read / bytes_per_second),
        "rollout_tokens_per_second": tokens / rollout_seconds,
        "rollout_against_generate": generate_seconds / rollout_seconds,
        "update_tokens_per_second": tokens / update_seconds,
        "update_share_of_matrix_throughput": update_flops / update_seconds / flops_per_second,
        "peak_gb": peak,
    }


def _varying(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(tokens) % 100 / 100 for tokens in completion_ids]


def _device_limits(device: torch.device, dtype: torch.dtype, side: int) -> tuple[float, float]:
    """Its FLOPs and its bytes per second, as measured."""
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    matmul, copying = (
        min(_timed(device, work)[1] for _ in range(5)) for work in (lambda: matrix @ matrix, matrix.clone)
    )
    return 2 * side**3 / matmul, 2 * matrix.nbytes / copying


def _time_generate(model: PreTrainedModel, prompts: list[list[int]], new_tokens: int) -> float:
    model.set_attn_implementation("sdpa")
    batch = torch.tensor(prompts, device=model.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, "eos_token_id": None}
    return _timed(model.device, lambda: model.generate(batch, attention_mask=torch.ones_like(batch), **options))[1]


def _timed(device: torch.device, work: Callable[[], Any]) -> tuple[Any, float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - started


def run(options: Options) -> int:
    """Print a line of JSON for each check, and return the exit status."""
    if not torch.cuda.is_available() and not options.small:
        print("There is no CUDA device here. `make gpu-check ARGS=--small` runs on a CPU.", file=sys.stderr)
        return 2
    distributed = Distributed(rlhf.ScoreConfig())
    device = distributed.device
    # The precision that runs get here, which is fp16 on a T4. A CPU tries them all.
    dtypes = dict.fromkeys([torch.float32, distributed.dtype]) if device.type == "cuda" else TOLERANCES
    checks: dict[str, Callable[[], dict[str, Any]]] = {
        f"parity {family} {dtype}": partial(check_parity, family, device, dtype)
        for family in (("llama", "gemma2") if options.small else FAST_FAMILIES)
        for dtype in dtypes
    }
    checks["learning"] = check_learning
    checks["speed"] = partial(measure_speed, options.small)
    failed = False
    for name, check in checks.items():
        result, seconds = _timed(device, check)
        print(json.dumps({"check": name, **result, "seconds": round(seconds, 1)}), flush=True)
        failed |= not result["passed"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(run(tyro.cli(Options)))
