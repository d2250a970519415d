"""As much of the GPU's path as a CPU can run: a traced graph stands in for a CUDA graph."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from benchmarks.gpu_check import stock_logprobs
from benchmarks.tiny import tiny_model
from rlhf.group import Continuation
from rlhf.model import flex
from rlhf.model.attention import scores_of
from rlhf.model.packing import pack
from rlhf.model.parity import choose_attention
from rlhf.rollout import graphs
from rlhf.rollout.engine import generate
from tests.llm.support import CPU, network_of
from tests.llm.test_packing import CONTINUATIONS
from tests.llm.test_rollout import REQUESTS, STOPS, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def tracer(traced):
    """Like a capture, tracing fixes every shape and Python value, and refuses to read a tensor's contents."""

    def record(work, rewind):
        traced.append(make_fx(work)())
        rewind()
        return traced[-1]

    return record


@pytest.mark.parametrize(("family", "dtype"), [("gemma2", "float32"), ("gpt2", "float32"), ("llama", "bfloat16")])
def test_the_decode_step_is_one_static_graph_a_bucket(family, dtype, monkeypatch):
    monkeypatch.setattr(graphs, "_FEWEST_ROWS", 4)
    network, traced = network_of(tiny_model(family), getattr(torch, dtype)), []
    replayed = generate(network, REQUESTS, 3, 0.7, STOPS, 7, record=tracer(traced))
    assert network.can_replay
    assert 1 <= len(traced) <= 4
    operators = {str(node.target) for graph in traced for node in graph.graph.nodes}
    assert not {
        name for name in operators if "_local_scalar_dense" in name or "nonzero" in name or "lift_fresh" in name
    }
    for request, group in zip(REQUESTS, replayed, strict=True):
        expected = stock_logprobs(
            tiny_model(family), [Continuation(request.prompt, each.tokens) for each in group], 0.7
        )
        actual = torch.tensor([logprob for each in group for logprob in each.logprobs])
        assert (actual - expected).abs().mean() < (1e-4 if dtype == "float32" else 0.1)
    if dtype == "float32":
        assert tokens_of(replayed) == tokens_of(generate(network, REQUESTS, 3, 0.7, STOPS))


def test_bf16_attention_scores_are_not_rounded():
    queries, keys = torch.tensor([[[32.0, 1.0]]]).bfloat16(), torch.tensor([[[32.0, 0.0], [32.0, 1.0]]]).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert scores_of(queries, keys).tolist() == [[[1024, 1025]]]


def reading_from_the_device(network):
    network.model.base_model.norm.register_forward_hook(lambda _, __, output: output * float(output.abs().sum() > 0))
    return tracer([])


@pytest.mark.parametrize(
    ("recorder", "told"),
    [(lambda _: lambda work, rewind: lambda: None, "differs"), (reading_from_the_device, "cannot be recorded")],
)
def test_a_step_that_does_not_replay_is_found_at_start_up(recorder, told, capsys):
    network = network_of(tiny_model())
    expected = tokens_of(generate(network, REQUESTS, 3, 1.0, STOPS))
    assert tokens_of(generate(network, REQUESTS, 3, 1.0, STOPS, record=recorder(network))) == expected
    assert told in capsys.readouterr().err


@pytest.mark.parametrize("window", [None, 5])
def test_the_block_mask_equals_the_cpus_mask(window):
    layout = pack([each.inputs for each in CONTINUATIONS] + [[10] * 300], CPU)
    mask, places = flex.block_mask(layout.reach, layout.positions, window), torch.arange(len(layout.tokens))
    blocks = mask.to_dense()[0, 0].bool()
    computed = blocks[places[:, None] // flex.BLOCK, places // flex.BLOCK]
    visible = computed & mask.mask_mod(0, 0, places[:, None], places)
    assert torch.equal(visible, layout.visible(places[:, None], places, window))
    assert not blocks[-1, 0]  # which a causal mask would compute


@torch.no_grad()
def test_flex_attention_gives_stock_logprobs():
    stock = tiny_model("gemma2")
    network = network_of(stock)
    network.attends_in_blocks = True
    assert_close(network.logprobs(CONTINUATIONS), stock_logprobs(stock, CONTINUATIONS), atol=1e-4, rtol=0)


def test_flex_attention_is_not_chosen_where_it_is_wrong(monkeypatch):
    network = network_of(tiny_model())
    monkeypatch.setattr("rlhf.model.packing.attend_in_blocks", lambda mask, layer, query, *_: query.transpose(0, 1))
    assert "off by" in choose_attention(network)
    assert not network.attends_in_blocks
