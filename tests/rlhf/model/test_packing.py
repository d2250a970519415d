"""The packed forward pass against stock transformers, run on one sequence at a time."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.gpu_check import stock_logprobs
from benchmarks.tiny import FAST_FAMILIES, STOCK_FAMILIES, tiny_model
from rlhf.model.attention.packing import pack
from rlhf.model.batching import micro_batches, share_of
from rlhf.model.kernels import head
from rlhf.model.kernels.head import Head
from rlhf.model.kernels.layers import narrow_weights
from rlhf.types import Continuation
from tests.rlhf.support import CPU, network_of

SYSTEM = [1, 20, 21, 22, 23, 24, 25]
CONTINUATIONS = [
    Continuation([*SYSTEM, 30, 31], [40, 41, 42, 43, 44, 45, 46, 2]),
    Continuation([*SYSTEM, 30, 31], [40, 41, 0, 2]),  # the pad id in mid-reply is a token like any other
    Continuation([*SYSTEM, 30, 31], [2]),
    Continuation([*SYSTEM, 32], [4 + place % 90 for place in range(150)]),  # longer than a tile
    Continuation([9], [50, 51]),
    Continuation([9], [50, 51]),
]
token_lists = st.lists(st.integers(4, 6), min_size=1, max_size=7)
continuation_lists = st.lists(st.builds(Continuation, token_lists, token_lists), min_size=1, max_size=8)


@pytest.mark.parametrize("family", [*FAST_FAMILIES, *STOCK_FAMILIES])
def test_values_and_gradients_equal_separate_stock_passes(family):
    stock = tiny_model(family)
    network = network_of(stock)
    assert network.packed == (family in FAST_FAMILIES)

    expected, actual = stock_logprobs(stock, CONTINUATIONS, 0.7), network.logprobs(CONTINUATIONS, 0.7)
    assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 1, len(expected)) / len(expected)
    (expected @ weights).backward()
    (actual @ weights).backward()
    for (name, theirs), ours in zip(stock.named_parameters(), network.model.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, atol=2e-5, rtol=1e-3, msg=name)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_wide_enough_for_the_fast_products_equals_stock(family):
    stock = tiny_model(family, hidden_size=256, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.02)
    longer = [*CONTINUATIONS, Continuation(SYSTEM, [5 + place % 80 for place in range(400)])]
    network = network_of(stock)
    stock_logprobs(stock, longer).mean().backward()
    network.logprobs(longer).mean().backward()
    assert_close(*([each.grad for each in model.parameters()] for model in (network.model, stock)))


@pytest.mark.parametrize("saved_in", [torch.bfloat16, torch.float32])
def test_a_reference_is_narrowed_only_where_no_digit_is_lost(saved_in):
    model = tiny_model()
    for weight in model.parameters():
        weight.data = weight.data.to(saved_in).float()
    network = network_of(model)
    expected = network.logprobs(CONTINUATIONS)
    narrow_weights(network.model.base_model, torch.float32)
    assert network.model.base_model.layers[0].mlp.up_proj.weight.dtype == saved_in
    assert torch.equal(network.logprobs(CONTINUATIONS), expected)


def test_a_gpt2_row_scores_the_same_alone_and_in_any_batch():
    network = network_of(tiny_model("gpt2"))
    alone = torch.cat([network.logprobs([each]) for each in CONTINUATIONS])
    assert_close(network.logprobs(CONTINUATIONS), alone, atol=1e-4, rtol=0)


@given(st.lists(token_lists, min_size=1, max_size=8))
def test_each_prefix_is_stored_once_and_sees_only_itself(sequences):
    layout = pack(sequences, CPU)
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    assert len(layout.tokens) == len(prefixes)
    places = torch.arange(len(layout.tokens))
    for sequence, path in zip(sequences, layout.paths, strict=True):
        assert layout.positions[path].tolist() == list(range(len(sequence)))
        for end, place in enumerate(path, 1):
            assert layout.tokens[layout.visible(place, places, None)].tolist() == sequence[:end]


@given(continuation_lists, st.integers(1, 30), st.booleans())
def test_micro_batches_cover_everything_within_the_budget(continuations, budget, packed):
    batches = [continuations[each] for each in micro_batches([[each] for each in continuations], budget, packed=packed)]
    assert [each for batch in batches for each in batch] == continuations
    for batch in batches:
        rows = [each.prompt + each.tokens for each in batch]
        computed = len(pack(rows, CPU).tokens) if packed else len(rows) * max(map(len, rows))
        assert computed <= budget or len(batch) == 1


@given(continuation_lists, st.integers(1, 5))
def test_shares_cover_everything_once(continuations, ranks):
    shares = [share_of([[each] for each in continuations], rank, ranks) for rank in range(ranks)]
    assert [index for share in shares for index in range(share.start, share.stop)] == list(range(len(continuations)))


def test_shares_are_even_in_tokens_and_not_in_rows():
    continuations = [Continuation([1], [5] * length) for length in (30, 10, 10, 10)]
    assert [share_of([[each] for each in continuations], rank, 2) for rank in range(2)] == [slice(0, 1), slice(1, 4)]


@pytest.mark.parametrize("kept", [0, 300, 10**6])
def test_the_head_gives_the_same_in_many_chunks_kept_or_not(kept, monkeypatch):
    monkeypatch.setattr(head, "kept_bytes", lambda hidden: kept)
    monkeypatch.setattr(head, "chunk_width", lambda hidden: 7)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(6, 30), torch.randn(5, 6, requires_grad=True)
    targets, weights = torch.tensor([0, 6, 7, 29, 14]), torch.randn(5)
    expected = (2 * torch.tanh(layer(hidden) * 3 / 2) / 0.5).log_softmax(-1)[range(5), targets]
    actual = Head(layer, 3.0, 2.0).logprobs(hidden, targets, 0.5)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each @ weights, [hidden, *layer.parameters()]) for each in (actual, expected)))


def test_the_head_adds_to_a_gradient_in_place_only_in_a_plain_backward_pass(monkeypatch):
    monkeypatch.setattr(head, "chunk_width", lambda hidden: 7)
    layer, hidden, targets = torch.nn.Linear(6, 30), torch.randn(3, 6), torch.tensor([0, 7, 29])
    (expected,) = torch.autograd.grad(layer(hidden).log_softmax(-1)[range(3), targets].sum(), layer.weight)
    layer.weight.grad = torch.ones(30, 6)
    losses = [Head(layer, 1.0, None).logprobs(hidden, targets, 1.0).sum() for _ in range(2)]
    assert_close(*torch.autograd.grad(losses[0], layer.weight), expected)
    losses[1].backward()
    assert_close(layer.weight.grad, 1 + expected)


def test_logits_0_and_1_at_temperature_one_half():
    layer = torch.nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0], [1.0]])
    logprob = Head(layer, 1.0, None).logprobs(torch.ones(1, 1), torch.tensor([1]), 0.5)
    assert logprob.item() == pytest.approx(-0.1269, abs=1e-4)


def test_a_model_that_does_something_unknown_to_its_logits_takes_the_stock_path(capsys):
    model = tiny_model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    network = network_of(model)
    assert not network.packed
    assert "stock path" in capsys.readouterr().err
    assert_close(network.logprobs(CONTINUATIONS), stock_logprobs(model, CONTINUATIONS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_norms_and_rotary_embeddings_are_fused_without_touching_other_models(family):
    def operators(run):
        with torch.profiler.profile() as profile:
            run(CONTINUATIONS[:1])
        return {event.name for event in profile.events()}

    stock = tiny_model(family)
    fused, plain = operators(network_of(stock).logprobs), operators(lambda texts: stock_logprobs(stock, texts))
    assert {"_RMSNorm", "_Rotation"} <= fused - plain
