"""Rollouts through `generate`, for models that the engine cannot serve. The draws are still ours."""

from collections.abc import Collection, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlhf.model.hardware import kv_budget
from rlhf.model.network import Network
from rlhf.rollout.engine.scheduler import Job
from rlhf.rollout.sampling import Request, sample


def generate_stock(
    network: Network, jobs: Sequence[Job], temperature: float, stops: Collection[int], max_rows: int
) -> None:
    """Fill in the jobs' completions."""
    rows = [
        (request, uniforms, completion)
        for request, group in jobs
        for uniforms, completion in zip(request.uniforms(len(group)), group, strict=True)
    ]
    rows.sort(key=lambda row: (row[0].max_new_tokens, len(row[0].prompt)))
    config = network.model.config.get_text_config()
    longest = max(len(request.prompt) + request.max_new_tokens for request, _ in jobs)
    row_bytes = 2 * config.num_hidden_layers * config.hidden_size * network.dtype.itemsize * longest
    size = max(1, min(max_rows, kv_budget(network) // row_bytes))

    for _, alike in groupby(rows, lambda row: (row[0].max_new_tokens, network.ignores_padding or len(row[0].prompt))):
        batchable = list(alike)
        for start in range(0, len(batchable), size):
            batch, uniforms, completions = zip(*batchable[start : start + size], strict=True)
            tokens, logprobs = _generate(network, batch, np.stack(uniforms), temperature, stops)
            for completion, row, scores in zip(completions, tokens.tolist(), logprobs.tolist(), strict=True):
                length = next((place + 1 for place, token in enumerate(row) if token in stops), len(row))
                completion.tokens, completion.logprobs = row[:length], scores[:length]
                completion.finished = row[length - 1] in stops


def _generate(
    network: Network,
    requests: Sequence[Request],
    uniforms: np.ndarray,
    temperature: float,
    stops: Collection[int],
) -> tuple[Tensor, Tensor]:
    """Tokens and log-probs, twice [rows, steps]. What follows a row's stop token means nothing."""
    tokens, mask = network.pad([request.prompt for request in requests], side="left")
    draws = torch.from_numpy(uniforms).to(network.device)
    logprobs: list[Tensor] = []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        token, logprob = sample(logits, draws[:, len(logprobs), None], temperature)
        logprobs.append(logprob)
        return torch.zeros_like(logits).scatter_(1, token, 1.0)  # which greedy search then picks

    # `generate` fills unset options from the model's own settings, so those are set aside.
    model, checkpoint_settings = network.model, network.model.generation_config
    model.generation_config = GenerationConfig(
        max_new_tokens=draws.shape[1], eos_token_id=sorted(stops) or None, pad_token_id=0, use_cache=True
    )
    try:
        output = model.generate(tokens, attention_mask=mask, logits_processor=LogitsProcessorList([choose]))
    finally:
        model.generation_config = checkpoint_settings
    return output[:, tokens.shape[1] :], torch.cat(logprobs, 1)


@torch.no_grad()
def ignores_padding(network: Network) -> bool:
    """Some recurrent models read left padding as text. Those are batched by equal length instead."""
    short, long = Request([3, 4], 2), Request(list(range(3, 12)), 2)
    with network.in_float32():
        _, alone = _generate(network, [short, short], np.zeros((2, 2), np.float32), 0, ())
        _, padded = _generate(network, [short, long], np.zeros((2, 2), np.float32), 0, ())
    return torch.allclose(alone[0], padded[0], atol=1e-3)
