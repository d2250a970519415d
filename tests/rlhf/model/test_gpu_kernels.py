"""Triton's kernels, run by its interpreter on the CPU, against torch and stock transformers."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.gpu_check import check_parity
from benchmarks.tiny import tiny_model
from rlhf.model.attention.interface import Layer, soft_cap
from rlhf.model.kernels import gpu
from rlhf.model.kernels.head import Head
from rlhf.rollout.sampling import sample
from tests.rlhf.support import CPU, network_of

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _use_the_kernels(monkeypatch):
    monkeypatch.setattr(gpu, "runs_on", lambda device: True)
    torch.manual_seed(0)


def assert_same_function(ours, oracle, *operands):
    operands = [each.requires_grad_() for each in operands]
    found, expected = ours(*operands), oracle(*operands)
    direction = torch.randn_like(expected)
    assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_close(*(torch.autograd.grad(each, operands, direction) for each in (found, expected)), atol=2e-5, rtol=1e-4)


def test_rms_norm():
    assert_same_function(
        lambda inputs, weight: gpu.rms_norm(inputs.transpose(1, 2), weight, 0.1, torch.float32),
        lambda inputs, weight: functional.rms_norm(inputs.transpose(1, 2), (24,), weight, 0.1),
        torch.randn(1, 3, 2, 24),
        torch.randn(24),
    )


def test_the_rotary_embedding():
    cos, sin = torch.randn(2, 1, 4, 12)

    def heads(joined):
        return joined.transpose(1, 2).split([6, 3], 1)

    assert_same_function(
        lambda joined: torch.cat(gpu.rotate(*heads(joined), cos, sin, torch.float32), 1),
        lambda joined: torch.cat(apply_rotary_pos_emb(*heads(joined), cos, sin), 1),
        torch.randn(1, 4, 9, 12),
    )


def test_the_gate():
    assert_same_function(
        lambda joined: gpu.swiglu(*joined.chunk(2, -1)),
        lambda joined: functional.silu(joined[..., :1100]) * joined[..., 1100:],
        torch.randn(1, 3, 2200) * 4,
    )


@pytest.mark.parametrize("changes", [{}, {"hidden_act": "gelu"}])
def test_only_a_silu_gate_is_replaced(changes):
    network = network_of(tiny_model(**changes))
    assert network.packed
    assert ("forward" in vars(network.model.model.layers[0].mlp)) == (not changes)


@pytest.mark.parametrize(("scale", "cap", "temperature"), [(1, None, 1), (0.5, 2.0, 0.7)])
def test_the_head_over_several_chunks(scale, cap, temperature, monkeypatch):
    monkeypatch.setattr("rlhf.model.kernels.head.chunk_width", lambda hidden: 2500)
    head, targets = Head(torch.nn.Linear(8, 5100), scale, cap), torch.tensor([0, 2499, 2500, 5099])

    def oracle(hidden, *_):
        logits = soft_cap(head.projection(hidden) * scale, cap) / temperature
        return logits.log_softmax(-1)[range(4), targets]

    operands = torch.randn(4, 8) * 4, *head.projection.parameters()
    assert_same_function(lambda hidden, *_: head.logprobs(hidden, targets, temperature), oracle, *operands)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_draw_inverts_the_distribution_and_never_takes_an_impossible_token():
    logits, uniforms = torch.randn(2, 7000) * 3, torch.rand(2, 12)
    logits[:, :2100] = logits[:, -5:] = -torch.inf
    uniforms[:, :2] = torch.tensor([0, 1 - 2**-24])
    tokens, logprobs = sample(logits, uniforms, 0.7)
    expected = (logits.double() / 0.7).log_softmax(-1)
    assert_close(logprobs, expected.gather(1, tokens).float())
    assert logprobs.isfinite().all()
    ends = expected.exp().cumsum(-1).gather(1, tokens)
    assert ((ends - logprobs.exp() - 1e-6 < uniforms) & (uniforms < ends + 1e-6)).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_show_in_the_logprob(value):
    logits = torch.full((1, 3000), value)
    logits[0, 1:] = value if value < 0 else 0
    tokens, logprobs = sample(logits, torch.rand(1, 1), 1.0)
    assert 0 <= tokens.item() < 3000
    assert not logprobs.isfinite().any()


@pytest.mark.parametrize(("window", "cap"), [(None, None), (140, 1.5), (3, None)])
def test_decode_attention_over_several_blocks(window, cap):
    stored = [torch.randn(3, 2, length, size) for length in (200, 150) for size in (24, 20)]
    slots, prompt_lengths, own_lengths = rows = torch.tensor([[2, 0, 2], [200, 1, 200], [0, 149, 131]])
    query, key, value = torch.randn(6, 3, 24), torch.randn(2, 3, 24), torch.randn(2, 3, 20)
    after = [each.clone() for each in stored]
    for kept, new in zip(after[2:], (key, value), strict=True):
        kept[range(3), :, own_lengths] = new.transpose(0, 1)

    output = gpu.attend_to_store(Layer(0, 0.3, window, cap), query, key, value, stored, rows)
    assert_close(stored, after, atol=0, rtol=0)
    for row in range(3):
        keys, values = (
            torch.cat([prompts[slots[row], :, : prompt_lengths[row]], own[row, :, : own_lengths[row] + 1]], 1)
            for prompts, own in zip(after[:2], after[2:], strict=True)
        )
        keys, values = (each[:, -(window or 1000) :].repeat_interleave(3, 0) for each in (keys, values))
        weights = soft_cap(query[:, row, None] @ keys.mT * 0.3, cap).softmax(-1)
        assert_close(output[row], (weights @ values)[:, 0])


def test_a_whole_model_samples_and_trains_as_stock_transformers_does():
    assert check_parity("qwen3", CPU, torch.float32)["passed"]
