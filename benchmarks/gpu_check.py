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

import numpy as np
import torch
import tyro
from torch import Tensor
from transformers import PreTrainedModel

import rlhf
from benchmarks.tiny import FAST_FAMILIES, STOP, tiny_model, tiny_tokenizer
from rlhf.group import Continuation
from rlhf.model.batching import micro_batches
from rlhf.model.hardware import choose_dtype, micro_batch_budget
from rlhf.model.network import Network
from rlhf.model.training import prepare
from rlhf.rollout.engine import generate
from rlhf.rollout.sampling import Request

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
TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (0.05, 0.15)}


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
    torch.compiler.reset()
    heads_of_16 = {"hidden_size": 64} | ({"head_dim": 16} if "head_dim" in FAST_FAMILIES[family] else {})
    stock = tiny_model(family, initializer_range=0.07, **heads_of_16).to(device)  # FlexAttention takes none smaller
    network = prepare(copy.deepcopy(stock), device, dtype)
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
    passed = network.packed and gap < most_gap and gradient_gap < most_gradient_gap
    passed &= network.attends_in_blocks or device.type != "cuda"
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


def measure_speed(device: torch.device, dtype: torch.dtype, small: bool) -> dict[str, Any]:
    """Time a rollout and an update, beside `generate` and the device's own matrix throughput."""
    prompts, group_size, prompt_length, most_new, side = (2, 2, 8, 8, 64) if small else (64, 8, 100, 512, 8192)
    stock = tiny_model("qwen2", **({} if small else QWEN_05B))
    network = prepare(copy.deepcopy(stock), device, dtype)
    random = np.random.default_rng(0)
    requests = [
        Request(random.integers(4, 90, prompt_length).tolist(), int(random.integers(2, most_new + 1)), (index,))
        for index in range(prompts)
    ]
    generate(network, requests, group_size, 1.0, ())  # a warm-up, which compiles
    groups, rollout_seconds = _timed(device, lambda: generate(network, requests, group_size, 1.0, ()))
    continuations = [
        Continuation(request.prompt, each.tokens)
        for request, group in zip(requests, groups, strict=True)
        for each in group
    ]
    _backward(network, continuations)
    _, update_seconds = _timed(device, lambda: _backward(network, continuations))
    peak = torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else None

    stock.set_attn_implementation("sdpa")
    batch = torch.tensor([each.prompt for each in continuations], device=device)
    longest = max(request.max_new_tokens for request in requests)
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": longest, "max_new_tokens": longest}
    stock.to(device, dtype)
    _, stock_seconds = _timed(device, lambda: stock.generate(batch, attention_mask=torch.ones_like(batch), **options))

    matrix = torch.randn(side, side, device=device, dtype=dtype)
    product_seconds = min(_timed(device, lambda: matrix @ matrix)[1] for _ in range(5))
    tokens = sum(len(each.tokens) for each in continuations)
    bytes_a_second = 2 * matrix.nbytes / min(_timed(device, matrix.clone)[1] for _ in range(5))
    # Every step reads the weights, each running group's prompt, and each running row's own keys and values.
    tokens_read = sum(each.max_new_tokens * (prompt_length + group_size * each.max_new_tokens / 2) for each in requests)
    bytes_read = longest * network.model.num_parameters() * dtype.itemsize + tokens_read * network.kv_bytes_per_token
    update_flops = 6 * network.model.num_parameters() * (tokens + prompts * prompt_length)
    return {
        "passed": network.packed and (device.type != "cuda" or bool(network.can_replay and network.attends_in_blocks)),
        "cuda_graphs": network.can_replay,
        "flex_attention": network.attends_in_blocks,
        "rollout_against_bandwidth_floor": rollout_seconds / (bytes_read / bytes_a_second),
        "rollout_tokens_per_second": tokens / rollout_seconds,
        "rollout_against_generate": stock_seconds / rollout_seconds,
        "update_tokens_per_second": tokens / update_seconds,
        "update_share_of_matrix_throughput": (update_flops / update_seconds) / (2 * side**3 / product_seconds),
        "peak_gb": peak,
    }


def _backward(network: Network, continuations: list[Continuation]) -> None:
    for batch in micro_batches([[each] for each in continuations], micro_batch_budget([network], 0), packed=True):
        network.logprobs(continuations[batch]).mean().backward()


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
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    checks: dict[str, Callable[[], dict[str, Any]]] = {
        f"parity {family} {dtype}": partial(check_parity, family, device, dtype)
        for family in (("llama", "gemma2") if options.small else FAST_FAMILIES)
        for dtype in TOLERANCES
    }
    checks["learning"] = check_learning
    checks["speed"] = partial(measure_speed, device, choose_dtype("auto", device), options.small)
    failed = False
    for name, check in checks.items():
        result = check()
        print(json.dumps({"check": name, **result}), flush=True)
        failed |= not result["passed"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(run(tyro.cli(Options)))
