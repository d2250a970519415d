"""As much of the GPU's path as a CPU can run: a traced graph stands in for a CUDA graph."""

import copy
import importlib
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import rlhf
from benchmarks.gpu_check import stock_logprobs
from benchmarks.stand_in import QWEN_05B
from benchmarks.tiny import FAST_FAMILIES, tiny_model
from recipes.grpo_gsm8k import GPU as RECIPE
from rlhf.model import hardware
from rlhf.model.attention import flex
from rlhf.model.attention.interface import AttentionShape, Layer
from rlhf.model.attention.packing import pack
from rlhf.model.lora import add_lora
from rlhf.model.network import Network
from rlhf.model.parity import flex_obstacle
from rlhf.model.preparing import prepare
from rlhf.rollout.engine import graphs
from rlhf.rollout.engine.sampler import LocalSampler, generate, size_store
from rlhf.rollout.engine.step import Stepper
from rlhf.rollout.engine.store import Bucket, KVStore
from rlhf.rollout.engine.weights import SamplingWeights
from rlhf.rollout.sampling import Request
from rlhf.types import Continuation
from tests.rlhf.model.test_packing import CONTINUATIONS
from tests.rlhf.rollout.test_rollout import REQUESTS, STOPS, tokens_of
from tests.rlhf.support import CPU, grpo_trainer, network_of, objects, talkative_model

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
    """These scores are 1024 and 1025, which bf16 cannot tell apart."""
    query, key = torch.tensor([[[32.0, 1.0]] * 2]), torch.tensor([[[32.0, 0.0], [32.0, 1.0]]])
    output = pack([[5, 6]], CPU).attend(Layer(0, 1.0, None, None), query, key, torch.eye(2)[None].bfloat16())
    assert output[1, 0].tolist() == pytest.approx([0.269, 0.731], abs=0.003)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_graphs_are_recorded_once_and_follow_training(lora_rank, monkeypatch):
    monkeypatch.setattr("rlhf.rollout.engine.weights.frozen_linear", as_on_a_gpu)
    trainer, traced = grpo_trainer(lora_rank=lora_rank), []
    engine = LocalSampler(trainer.network, tracer(traced))
    before = engine.generate(REQUESTS, 3, 1.0, STOPS)
    recorded = len(traced)
    trainer.train_step()
    after = engine.generate(REQUESTS, 3, 1.0, STOPS)
    assert len(traced) == recorded
    assert tokens_of(before) != tokens_of(after)
    assert after == generate(trainer.network, REQUESTS, 3, 1.0, STOPS, record=tracer([]))

    assert engine.stop_keeping()
    assert engine.generate(REQUESTS, 3, 1.0, STOPS) == after
    assert not engine.stop_keeping()


def as_on_a_gpu(weight, bias):
    return lambda inputs: torch.nn.functional.linear(inputs, weight, bias), False


def test_a_model_with_no_room_for_a_copy_samples_from_its_own_weights(monkeypatch):
    trainer = grpo_trainer()
    trainer.train_step()
    expected = tokens_of(generate(trainer.network, REQUESTS, 3, 1.0, STOPS))
    monkeypatch.setattr(hardware, "total_bytes", lambda device: trainer.network.footprint.held)
    monkeypatch.setattr("rlhf.rollout.engine.sampler.SamplingWeights", None)
    assert tokens_of(generate(trainer.network, REQUESTS, 3, 1.0, STOPS)) == expected


class Kernels(TorchDispatchMode):
    """Counts the operators that compute something. `rms_norm` is one of them, as it is one kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        inputs = {each.untyped_storage()._cdata for each in args if isinstance(each, torch.Tensor)}
        outputs = result if isinstance(result, tuple | list) else [result]
        is_view = all(isinstance(each, torch.Tensor) and each.untyped_storage()._cdata in inputs for each in outputs)
        self.counts[str(function)] += function._schema.is_mutable or not is_view
        return result


def decode_step(network):
    """Runs one, and returns its kernels."""
    store = KVStore(2, 16, 4, 16)
    for shape in network.attention_shapes:
        key = torch.zeros(shape.kv_heads, 1, shape.key_size, device=network.device)
        store.layer(shape.layer.index, key, key.to(network.dtype))
    stepper = Stepper(network, store, RECIPE["group_size"], 1.0, 8)
    with SamplingWeights(network).in_use(), torch.inference_mode(), network.autocast(), Kernels() as kernels:
        stepper.step(Bucket(4, 2, 16, 16))
    return kernels.counts


def test_the_recipes_model_decodes_a_token_in_under_900_operators(monkeypatch):
    monkeypatch.setattr("rlhf.rollout.engine.weights.frozen_linear", as_on_a_gpu)
    model = tiny_model("qwen2", **{name: QWEN_05B[name] for name in ("num_hidden_layers", "layer_types")})
    counts = decode_step(prepare(model, CPU, torch.bfloat16, trained_by=rlhf.GRPOConfig(lora_rank=RECIPE["lora_rank"])))
    print(counts.total(), +counts)
    assert 24 * 4 < counts.total() < 900


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_the_decode_step_never_reads_from_the_device_or_mixes_devices(family, monkeypatch):
    """Either would raise on the meta device, whose tensors have no contents. Autocast does not know that device."""
    on_cpu, autocast, is_enabled = network_of(tiny_model(family)), torch.autocast, torch.is_autocast_enabled
    monkeypatch.setattr(torch, "autocast", lambda _device, **options: autocast("cpu", **options))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _device="cpu": is_enabled("cpu"))
    network = replace(on_cpu, model=copy.deepcopy(on_cpu.model).to("meta"))
    assert network.device.type == "meta"
    assert decode_step(network).total()


@pytest.mark.parametrize(("gigabytes", "dtype", "tokens"), [(80, torch.bfloat16, 16384), (15, torch.float16, 2048)])
def test_the_recipe_fits_an_h100_and_a_t4(gigabytes, dtype, tokens, monkeypatch):
    config = tiny_model("qwen2").config
    config.update(QWEN_05B | {"head_dim": 64})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype if gigabytes == 80 else torch.float32)
    adapted = add_lora(model.requires_grad_(False), rlhf.GRPOConfig(lora_rank=RECIPE["lora_rank"]))
    shapes = [AttentionShape(Layer(index, 1 / 8, None, None), 14, 2, 64, 64) for index in range(24)]
    network = Network(model, dtype, packed=True, attention_shapes=shapes, adapted=adapted)
    network.device = torch.device("cuda")
    monkeypatch.setattr(hardware, "total_bytes", lambda device: gigabytes * 2**30)

    requests = [Request([5] * 200, RECIPE["max_new_tokens"])] * RECIPE["prompts_per_step"]
    store = size_store(network, requests, RECIPE["group_size"], 1024)
    assert store.rows == RECIPE["prompts_per_step"] * RECIPE["group_size"]
    assert hardware.has_room_for_a_copy(network)
    assert hardware.micro_batch_budget([network], 0) >= tokens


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


@pytest.fixture
def compiler(monkeypatch):
    """FlexAttention as a GPU would run it, with a backend that counts its variants and needs no Triton."""
    module = importlib.import_module("torch.nn.attention.flex_attention")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = cache(lambda: torch.compile(flex.flex_attention, fullgraph=True, backend=counter))
    monkeypatch.setattr(module, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "is_available", lambda device: True)
    monkeypatch.setattr(flex, "_kernel", compiled)
    torch.compiler.reset()
    return counter


def test_flex_attention_compiles_only_for_training_and_only_at_start_up(compiler):
    generate(network_of(tiny_model()), REQUESTS, 2, 1.0, STOPS)
    assert compiler.frame_count == 0

    data = [{"prompt": "x" * length} for length in (3, 140, 290, 480)]
    trainer = grpo_trainer(objects(talkative_model(), data=data), dtype="bfloat16", prompts_per_step=1, group_size=9)
    at_start_up = compiler.frame_count
    assert trainer.network.attends_in_blocks
    assert [trainer.train_step().metrics["kl"] > 0 for _ in data] == [False, True, True, True]
    assert compiler.frame_count == at_start_up <= 2


def test_flex_attention_gives_stock_logprobs_for_two_soft_caps_in_one_process(compiler):
    for cap in (0.5, 0.8):
        stock = tiny_model("gemma2", attn_logit_softcapping=cap)
        network = prepare(copy.deepcopy(stock), CPU, torch.float32, trained_by=rlhf.SFTConfig(lora_rank=0))
        assert network.attends_in_blocks
        assert_close(network.logprobs(CONTINUATIONS), stock_logprobs(stock, CONTINUATIONS), atol=1e-4, rtol=0)


def dense_attention(error):
    """A stand-in for Triton's kernel, which also rounds its weights to bf16, with its scale off by a factor."""

    def attend(mask, layer, query, key, value):
        places = torch.arange(query.shape[1])
        key, value = (each.repeat_interleave(len(query) // len(each), 0) for each in (key, value))
        scores = query.bfloat16().float() @ key.bfloat16().float().mT * layer.scale * error
        weights = scores.masked_fill(~mask.mask_mod(0, 0, places[:, None], places), -torch.inf).softmax(-1)
        return (weights.bfloat16() @ value).transpose(0, 1)

    return attend


@pytest.mark.parametrize(("error", "is_chosen"), [(1.0, True), (1.05, False), (float("nan"), False)])
def test_flex_attention_is_chosen_if_it_differs_only_by_rounding(error, is_chosen, monkeypatch):
    monkeypatch.setattr("rlhf.model.attention.packing.attend_in_blocks", dense_attention(error))
    obstacle = flex_obstacle([AttentionShape(Layer(0, 1 / 8, None, None), 9, 3, 64, 64)], torch.bfloat16, CPU)
    assert obstacle is None if is_chosen else "off by" in obstacle
