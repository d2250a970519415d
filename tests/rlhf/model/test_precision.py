"""Half precision: what it must not change, and how near to fp32 it stays."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from benchmarks.gpu_check import check_parity, stock_logprobs
from benchmarks.tiny import FAST_FAMILIES, tiny_model, tiny_tokenizer
from classic.runtime.system.seeding import seeded
from rlhf.distributed import devices
from rlhf.model.attention import interface as attention
from rlhf.model.kernels.precision import rounded
from rlhf.model.preparing import prepare
from rlhf.rollout.engine import stock
from rlhf.rollout.engine.sampler import generate
from rlhf.rollout.engine.weights import SamplingWeights
from rlhf.training import Batch, loss_scale
from rlhf.types import Continuation
from tests.helpers import read_lines, without_times
from tests.rlhf.algorithms.test_ppo import digits, ppo_trainer
from tests.rlhf.model.test_packing import CONTINUATIONS
from tests.rlhf.rollout.test_rollout import REQUESTS, STOPS
from tests.rlhf.support import (
    CPU,
    PROMPTS,
    SMALL,
    grpo_trainer,
    network_of,
    objects,
    pairs,
    run_grpo,
    save_model,
    talkative_model,
    tiny_classifier,
    varying,
    watch_gradients,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HALVES = ["bfloat16", "float16"]
halves = pytest.mark.parametrize("dtype", HALVES)


def flat(gradients):
    return torch.cat([each.flatten() for each in gradients.values()])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@halves
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_logprobs_and_gradients_are_near_those_of_stock_fp32(family, dtype):
    result = check_parity(family, CPU, getattr(torch, dtype))
    assert result["passed"], result


@given(st.sampled_from([torch.bfloat16, torch.float16]), st.floats(2**-10, 100, width=32), st.sampled_from([-1, 1]))
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(dtype, size, sign):
    weight = torch.full((40_000,), sign * size)
    result, gap = rounded(weight, dtype).double(), size * torch.finfo(dtype).eps
    assert len(result.unique()) <= 2
    assert (result - weight).abs().max() < gap
    assert abs(result.mean() - sign * size) < gap / 50
    assert torch.equal(rounded(result.float(), dtype), result.to(dtype))


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_an_update_below_bf16s_resolution_reaches_the_sampler_the_trainer_and_the_export(lora_rank):
    """Rounded to the nearest, none of these weights would move, and each shift in log-probs would be 0."""
    model = tiny_model(hidden_size=256, intermediate_size=512, initializer_range=0.05)
    for weight in model.parameters():
        # With norms of 1, the first block's outputs would be exact in bf16, and so would round back to what they were.
        weight.data = weight.data.sign().mul(1.5 / 32) if weight.ndim > 1 else torch.linspace(0.7, 1.3, len(weight))
    trainer = grpo_trainer(objects(model), dtype="bfloat16", lora_rank=lora_rank, lora_alpha=4, max_grad_norm=1e9)
    for weight in trainer.optimizer.weights.values():
        weight.requires_grad_(weight.ndim > 1)  # Norms stay in fp32, so their updates would always show.
    network, text = trainer.network, [Continuation([1], [4 + place * 7 % 90 for place in range(200)])]

    @torch.no_grad()
    def totals():
        with SamplingWeights(network).in_use():
            sampler = network.logprobs(text).sum().item()
        return sampler, network.logprobs(text).sum().item()

    _, start = totals()
    trainer.optimizer.backward(-network.logprobs(text).sum())
    trainer.optimizer.step(4e-4 if lora_rank else 1e-4)
    found = totals()
    trainer.export(Path("exported"))
    exported = type(model).from_pretrained("exported")
    for old, new in zip(model.parameters(), exported.parameters(), strict=True):
        assert torch.equal(old.bfloat16(), new.bfloat16())

    shift = (stock_logprobs(exported, text) - stock_logprobs(model, text)).sum().item()
    found += (network_of(exported, torch.bfloat16).logprobs(text).sum().item(),)
    assert [each - start for each in found] == pytest.approx([shift] * 3, rel=0.15)


@halves
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("algorithm", ["grpo", "grpo-without-penalty", "ppo-shared", "ppo-separate"])
def test_the_kl_is_exactly_0_before_the_first_update(algorithm, family, lora_rank, dtype):
    given, shared = objects(talkative_model(family)), {"dtype": dtype, "lora_rank": lora_rank, "micro_batch_tokens": 60}
    if algorithm.startswith("ppo"):
        trainer = ppo_trainer(given, critic=algorithm.removeprefix("ppo-"), **shared)
    else:
        trainer = grpo_trainer(given, kl_coef=0.04 * (algorithm == "grpo"), **shared)
    assert trainer.train_step().metrics["kl"] == 0
    assert trainer.train_step().metrics["kl"] > 0


@halves
def test_a_model_has_no_kl_from_itself_in_eval_or_dpo(dtype):
    config = rlhf.EvalConfig(model=save_model("tiny"), baseline="tiny", max_new_tokens=8, dtype=dtype)
    assert rlhf.evaluate(config, data=PROMPTS, reward=varying)["kl"] == 0
    for lora_rank in (0, 4):
        run = rlhf.dpo(rlhf.DPOConfig(model="tiny", steps=1, dtype=dtype, lora_rank=lora_rank), data=pairs(40))
        assert run.summary["before"]["accuracy"] == read_lines(run.path / "metrics.jsonl")[0]["accuracy"] == 0.5


@pytest.mark.parametrize(("shift", "weight"), [(-0.4, 1.4918), (0.4, 0.6703), (-3.0, 2.0)])
def test_ppo_weighs_each_token_by_how_far_the_sampler_was_off(shift, weight):
    def gradient(shift):
        trainer = ppo_trainer(passes=1, value_coef=0)
        seen, groups = watch_gradients(trainer), trainer.rollout()
        for sample in (sample for group in groups for sample in group):
            sample.turns[0].logprobs[:] = [each + shift for each in sample.turns[0].logprobs]
        trainer.rollout = lambda: groups
        trainer.train_step()
        return flat(seen[0])

    assert relative_error(gradient(shift), weight * gradient(0)) < 1e-3


@halves
@pytest.mark.parametrize("train", [rlhf.grpo, rlhf.ppo])
def test_it_learns(train, dtype):
    settings = {"steps": 20, "prompts_per_step": 16, "max_new_tokens": 4, "lr": 5e-3, "dtype": dtype}
    config = rlhf.GRPOConfig(**SMALL | settings)
    if train is rlhf.ppo:
        config = rlhf.PPOConfig(**SMALL | settings, unfinished_penalty=0)
    first, *_, last = read_lines(train(config, **objects(tiny_model(), digits)).path / "metrics.jsonl")
    assert first["reward"] < 0.25 < 0.5 < last["reward"]


def scaled_gradient(dtype, loss_size, scale=None):
    trainer = grpo_trainer(objects(talkative_model(initializer_range=0.05)), dtype=dtype, lora_rank=0)
    if scale:
        trainer.optimizer.loss_scale.factor = scale
    trainer.engine.forward_backward(
        Batch([[each] for each in CONTINUATIONS]),
        lambda batch: (loss_size * trainer.network.logprobs(batch.sequences), {}),
    )
    return flat(trainer.optimizer.gradients()), trainer.optimizer.loss_scale


def test_loss_scaling_saves_small_gradients():
    expected, _ = scaled_gradient("float32", 1e-7)
    assert relative_error(scaled_gradient("float16", 1e-7)[0], expected) < 0.01
    assert relative_error(scaled_gradient("float16", 1e-7, scale=1)[0], expected) > 0.1


def test_an_update_that_overflows_is_repeated_at_a_lower_scale():
    gradient, scale = scaled_gradient("float16", 100)
    assert scale.factor < loss_scale.LossScale().factor / 16
    assert relative_error(gradient, scaled_gradient("float32", 100)[0]) < 0.01


def test_a_gradient_that_no_scale_mends_is_left_to_the_guard():
    gradient, scale = scaled_gradient("float16", torch.nan)
    assert not gradient.isfinite().all()
    assert scale.factor == loss_scale.LossScale().factor


def test_a_model_that_overflows_fp16_runs_in_fp32(capsys):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    network = network_of(model, torch.float16)
    assert "its activations overflow" in capsys.readouterr().err
    assert_close(network.logprobs(CONTINUATIONS), stock_logprobs(model, CONTINUATIONS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_a_resumed_run_keeps_its_precision_on_other_hardware_and_ends_the_same(dtype, monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_BETWEEN_DOUBLINGS", 2)
    monkeypatch.setattr(devices, "fastest_dtype", lambda device: getattr(torch, dtype))
    settings = {"dtype": "auto", "lora_rank": 0}
    given = objects(reward=save_model("scorer", tiny_classifier()))
    whole = run_grpo(given, out="whole", steps=6, **settings)
    run_grpo(given, out="parts", steps=3, **settings)
    monkeypatch.setattr(devices, "fastest_dtype", lambda device: torch.float32 if dtype in HALVES else torch.bfloat16)
    parts = run_grpo(given, out="parts", steps=6, resume=True, **settings)

    assert json.loads(Path("parts/config.json").read_text())["setup"]["dtype"] == dtype
    assert without_times(read_lines("parts/metrics.jsonl")) == without_times(read_lines("whole/metrics.jsonl"))
    assert_close(*(load_file(each.model / "model.safetensors") for each in (whole, parts)), atol=0, rtol=0)
    scales = [torch.load(max(each.path.glob("checkpoints/*.pt")))["trainer"]["learner"] for each in (whole, parts)]
    assert scales[0].get("loss_scale") == scales[1].get("loss_scale")


@halves
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_runs_in_half_precision_with_its_head_in_fp32(family, dtype, capsys):
    folder = save_model("scorer", tiny_classifier(family, initializer_range=0.1), tiny_tokenizer(chat=False))

    def scores(dtype):
        return torch.tensor(
            [row["chosen"] for row in rlhf.score(rlhf.ScoreConfig(dtype=dtype), data=pairs(), reward=folder)]
        )

    half, exact = scores(dtype), scores("float32")
    assert f"in {dtype}" in capsys.readouterr().err
    assert 0 < relative_error(half, exact) < 0.05
    assert not torch.equal(half, half.to(getattr(torch, dtype)).float())


@halves
@pytest.mark.parametrize("family", ["deberta", "deberta-v2", "roberta", "modernbert"])
def test_every_encoder_scores_near_fp32_or_in_it(family, dtype):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tiny_tokenizer()), "pad_token_id": 0, "pooler_hidden_size": 32}
    with seeded(0):
        model = AutoModelForSequenceClassification.from_config(
            AutoConfig.for_model(family, num_labels=1, **shape, **tokens)
        )
    folder = save_model("scorer", model, tiny_tokenizer(chat=False))
    half, exact = (
        [row["chosen"] for row in rlhf.score(rlhf.ScoreConfig(dtype=each), data=pairs(), reward=folder)]
        for each in (dtype, "float32")
    )
    assert half == pytest.approx(exact, abs=0.05 * max(map(abs, exact)))


@halves
@pytest.mark.parametrize("saved_in", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["qwen3_moe", "olmo2", "gemma3_text", "gpt_neox", "bloom", "mamba"])
def test_other_layers_take_half_precision(family, lora_rank, saved_in, dtype):
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
    model = talkative_model(family, initializer_range=0.05, **experts if "moe" in family else {})
    trainer = grpo_trainer(objects(save_model("tiny", model.to(saved_in))), dtype=dtype, lora_rank=lora_rank)
    metrics = trainer.train_step().metrics
    assert trainer.network.packed == (family not in ("bloom", "mamba"))
    assert metrics["kl"] == 0 < metrics["grad_norm"]
    assert metrics["sampler_gap"] < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_with_attention_sinks_takes_the_stock_path(dtype, capsys):
    model = tiny_model("gpt_oss", head_dim=8, num_local_experts=2, num_experts_per_tok=1).to(dtype)
    assert not network_of(model, dtype).packed
    assert "s_aux" in capsys.readouterr().err


def test_the_probe_sees_a_slightly_wrong_attention_scale_in_bf16(monkeypatch):
    model, layer = tiny_model().bfloat16(), attention.Layer
    network = network_of(model, torch.bfloat16)
    assert network.packed
    assert network.model.lm_head.weight.dtype == torch.bfloat16
    monkeypatch.setattr(attention, "Layer", lambda index, scale, *rest: layer(index, 1.02 * scale, *rest))
    assert not network_of(model, torch.bfloat16).packed


@pytest.mark.skipif(not try_to_load_from_cache(SMOLLM2, "model.safetensors"), reason="tests download nothing")
def test_the_probe_tells_right_from_wrong_on_trained_weights_in_bf16(monkeypatch):
    def is_packed():
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
        return prepare(model, CPU, torch.bfloat16, tokenizer=AutoTokenizer.from_pretrained(SMOLLM2)).packed

    assert is_packed()
    layer = attention.Layer
    monkeypatch.setattr(attention, "Layer", lambda index, scale, *rest: layer(index, 1.02 * scale, *rest))
    assert not is_packed()


def test_the_probe_sees_an_adapter_that_is_applied_wrongly(monkeypatch):
    monkeypatch.setattr(
        "rlhf.model.kernels.layers._adapter", lambda it: (it.lora_A.default.weight, it.lora_B.default.weight)
    )
    assert not grpo_trainer(dtype="bfloat16").network.packed


def test_the_stock_path_pads_its_prompts_into_one_batch_in_bf16(monkeypatch):
    network, calls, generate_batch = network_of(tiny_model("bloom").bfloat16(), torch.bfloat16), [], stock._generate
    generate(network, REQUESTS, 1, 0, STOPS)
    monkeypatch.setattr(stock, "_generate", lambda *args: calls.append(args) or generate_batch(*args))
    generate(network, REQUESTS, 1, 0, STOPS)
    assert len(calls) == 1


@pytest.mark.parametrize(("dtype", "scale"), [("float32", None), ("float16", None), ("float16", 2.0**16)])
def test_several_backward_calls_add_up(dtype, scale):
    """At the larger scale the second call overflows, and the first has to be repeated too."""

    def gradient(*sizes):
        trainer = grpo_trainer(objects(talkative_model(initializer_range=0.05)), dtype=dtype, lora_rank=0)
        if scale:
            trainer.optimizer.loss_scale.factor = scale
        batch = Batch([[each] for each in CONTINUATIONS]).select(torch.tensor([1, 0]))
        for size in sizes:
            trainer.engine.forward_backward(
                batch, lambda each, size=size: (size * trainer.network.logprobs(each.sequences).sum(), {})
            )
        assert not scale or trainer.optimizer.loss_scale.factor < scale
        return flat(trainer.optimizer.gradients())

    assert relative_error(gradient(0.05, 1), gradient(1.05)) < 0.01
