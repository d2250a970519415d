"""Is the fast path right on this GPU, does it learn, and how fast is it? Needs no download.

make gpu-check                  on a CUDA machine
make gpu-check ARGS=--small     the same logic, small enough for a CPU
"""

import copy
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor
from transformers import PreTrainedModel

import rlhf
from benchmarks.stand_in import stand_in_model, stand_in_prompts
from benchmarks.tiny import FAST_FAMILIES, STOP, tiny_model, tiny_tokenizer
from recipes.grpo_gsm8k import GPU as RECIPE
from rlhf.algorithms.grpo import GRPO
from rlhf.distributed.processes import Distributed
from rlhf.model.attention import flex
from rlhf.model.kernels import gpu
from rlhf.model.preparing import prepare
from rlhf.rollout.engine.sampler import generate
from rlhf.rollout.engine.store import bytes_per_token
from rlhf.rollout.sampling import Request
from rlhf.types import Continuation

# The largest mean error in a log-prob, and the largest relative error in the gradient.
TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (0.05, 0.15), torch.float16: (0.01, 0.03)}
# Compiling FlexAttention takes most of the time, so only one family does: the one with a window and a soft cap.
COMPILED_FAMILY = "gemma2"
TRAINERS: dict[str, tuple[Callable[..., Any], Any, dict[str, Any]]] = {
    "grpo": (rlhf.grpo, rlhf.GRPOConfig, {"max_new_tokens": 24}),
    "gspo": (rlhf.grpo, rlhf.GRPOConfig, {"max_new_tokens": 24, "variant": "gspo", "passes": 2, "lora_rank": 0}),
    "episodes": (rlhf.grpo, rlhf.GRPOConfig, {"max_new_tokens": 24, "env": "guess-the-number"}),
    "ppo": (rlhf.ppo, rlhf.PPOConfig, {"max_new_tokens": 24}),
    "reward": (rlhf.reward, rlhf.RewardConfig, {}),
    "sft": (rlhf.sft, rlhf.SFTConfig, {"lora_rank": 0, "batch_size": 64}),
    "dpo": (rlhf.dpo, rlhf.DPOConfig, {}),
}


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


def check_resuming(name: str) -> dict[str, Any]:
    """A run that is stopped and resumed must export the very weights of one that is not."""
    train, kind, settings = TRAINERS[name]
    rows = [
        {"prompt": f"Say {n}" + "!" * (n % 90), "chosen": str(n**9), "rejected": "no" * (1 + n % 7)} for n in range(160)
    ]
    rewards = {"reward": _varying} if "max_new_tokens" in settings else {}

    def exported(out: Path, *callbacks: Callable[[dict[str, Any]], None], resume: bool = False) -> bytes:
        config = kind(out=str(out), steps=4, lr=1e-3, eval_limit=8, resume=resume, **settings)
        model = tiny_model(hidden_size=64, initializer_range=0.07)
        train(config, model=model, tokenizer=tiny_tokenizer(), data=rows, callbacks=callbacks, **rewards)
        return b"".join(file.read_bytes() for file in sorted(out.glob("model/*.safetensors")))

    def stop(metrics: dict[str, Any]) -> None:
        if metrics["step"] == 2:
            raise rlhf.StopTraining

    with tempfile.TemporaryDirectory() as folder:
        whole, halfway = exported(Path(folder, "whole")), exported(Path(folder, "parts"), stop)
        return {"passed": exported(Path(folder, "parts"), resume=True) == whole != halfway}


def check_commands() -> dict[str, Any]:
    """`eval` and `chat` must give the greedy reply of stock transformers."""
    stock, tokenizer, prompt = tiny_model(), tiny_tokenizer(), [{"role": "user", "content": "Hello"}]
    tokens = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    reply = stock.generate(**tokens, max_new_tokens=12, do_sample=False)[0, tokens["input_ids"].shape[1] :].tolist()
    settings: dict[str, Any] = {"dtype": "float32", "temperature": 0, "max_new_tokens": 12}

    def is_stock(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(each == reply) for each in completion_ids]

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        stock.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        rlhf.chat(rlhf.ChatConfig(model=folder, **settings), ["Hello"])
        said = printed.getvalue()
        metrics = rlhf.evaluate(rlhf.EvalConfig(model=folder, **settings), data=[{"prompt": prompt}], reward=is_stock)
    return {"passed": metrics["reward"] == 1 and tokenizer.decode(reply, skip_special_tokens=True).strip() in said}


def measure_speed(small: bool) -> dict[str, Any]:
    """Time a step of the recipe on a random model of its shape, beside the device's own limits."""
    names = ("lora_rank", "lr", "prompts_per_step", "group_size", "max_new_tokens", "kl_coef")
    shrunk: dict[str, Any] = {"prompts_per_step": 2, "max_new_tokens": 8} if small else {}
    config = rlhf.GRPOConfig(**{name: RECIPE[name] for name in names} | shrunk, eval_limit=0)
    distributed = Distributed(config)
    device, dtype = distributed.device, distributed.dtype
    stock = stand_in_model(config.max_new_tokens // 2, **({"shape": {}} if small else {}))
    data = stand_in_prompts(2 * config.prompts_per_step)
    trainer = GRPO(
        config, distributed, {"model": stock, "tokenizer": tiny_tokenizer(), "data": data, "reward": _varying}
    )
    network = trainer.network

    first_kl = trainer.train_step().metrics["kl"]  # This step is the warm-up, which compiles and records.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    groups, rollout_seconds = _timed(device, trainer.rollout)
    trainer.sample_groups = lambda: groups  # type: ignore[method-assign]
    metrics, update_seconds = _timed(device, lambda: trainer.train_step().metrics)
    peak = torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else None
    trainer.collector.sampler.stop_keeping()

    lengths = [[len(sample.tokens) for sample in group] for group in groups]
    prompts = [group[0].turns[0].prompt for group in groups]
    tokens, longest, weights = sum(map(sum, lengths)), max(map(max, lengths)), stock.num_parameters()
    # Every decode step reads the weights, each running group's prompt, and each running row's own keys and values.
    tokens_read = sum(
        max(group) * len(prompt) + sum(length**2 / 2 for length in group)
        for prompt, group in zip(prompts, lengths, strict=True)
    )
    token_bytes = bytes_per_token(network.attention_shapes, dtype, device)
    bytes_read = longest * weights * dtype.itemsize + tokens_read * token_bytes
    # The reference's pass, the policy's, and a backward pass that needs no gradient for the frozen weights.
    update_flops = 6 * weights * (tokens + sum(map(len, prompts)))
    flops_per_second, bytes_per_second = _device_limits(device, dtype, 64 if small else 8192)
    passed = network.packed and network.attends_in_blocks == flex.is_available(device)
    passed &= bool(network.can_replay) == (device.type == "cuda") and first_kl < 1e-6
    passed &= gpu.runs_on(device) == flex.is_available(device) and metrics["sampler_gap"] < 0.2
    return {
        "passed": passed,
        "cuda_graphs": network.can_replay,
        "triton_kernels": gpu.runs_on(device),
        "flex_attention": network.attends_in_blocks,
        "first_kl": first_kl,
        "sampler_gap": metrics["sampler_gap"],
        "step_seconds": rollout_seconds + update_seconds,
        "rollout_against_bandwidth_floor": rollout_seconds / (bytes_read / bytes_per_second),
        "rollout_tokens_per_second": tokens / rollout_seconds,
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


def _timed(device: torch.device, work: Callable[[], Any]) -> tuple[Any, float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - started


def _dtypes(family: str, distributed: Distributed) -> list[torch.dtype]:
    """fp32 and the precision that runs get here. The compiled family also tries fp16, and a CPU tries them all."""
    if distributed.device.type != "cuda":
        return list(TOLERANCES)
    return list(dict.fromkeys([torch.float32, distributed.dtype, *([torch.float16] * (family == COMPILED_FAMILY))]))


def run(options: Options) -> int:
    """Print a line of JSON for each check, and return the exit status."""
    if not torch.cuda.is_available() and not options.small:
        print("There is no CUDA device here. `make gpu-check ARGS=--small` runs on a CPU.", file=sys.stderr)
        return 2
    distributed = Distributed(rlhf.ScoreConfig())
    device = distributed.device
    checks: dict[str, Callable[[], dict[str, Any]]] = {
        f"parity {family} {dtype}": partial(check_parity, family, device, dtype)
        for family in (("llama", "gemma2") if options.small else FAST_FAMILIES)
        for dtype in _dtypes(family, distributed)
    }
    checks["learning"] = check_learning
    checks["commands"] = check_commands
    checks |= {f"resuming {name}": partial(check_resuming, name) for name in (["grpo"] if options.small else TRAINERS)}
    checks["speed"] = partial(measure_speed, options.small)
    failed = False
    for name, check in checks.items():
        result, seconds = _timed(device, check)
        print(json.dumps({"check": name, **result, "seconds": round(seconds, 1)}), flush=True)
        failed |= not result["passed"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(run(tyro.cli(Options)))
