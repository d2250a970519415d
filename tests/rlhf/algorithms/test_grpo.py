"""What a GRPO step computes."""

import copy
import math
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.gpu_check import stock_logprobs
from benchmarks.tiny import FAST_FAMILIES, STOCK_FAMILIES, tiny_model, tiny_tokenizer
from classic.runtime.errors import RunStopped
from rlhf.data.example import Example
from rlhf.model.chat.format import ChatFormat
from rlhf.training import Batch
from rlhf.types import Continuation
from tests.helpers import read_lines, without_times
from tests.rlhf.support import (
    grpo_trainer,
    objects,
    run_grpo,
    save_model,
    talkative_model,
    varying,
    watch_gradients,
)

PROBE = [Continuation([1, 8, 9], [10, 11, 12])]


def first_gradient(given=None, **settings):
    trainer = grpo_trainer(given, **settings)
    gradients = watch_gradients(trainer)
    return trainer.train_step().metrics, gradients[0]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", [*FAST_FAMILIES, *STOCK_FAMILIES])
def test_every_family_trains_and_exports_what_was_trained(family, lora_rank):
    original = talkative_model(family)
    trainer = grpo_trainer(objects(original), lora_rank=lora_rank, temperature=0.7)
    first, second = trainer.train_step().metrics, trainer.train_step().metrics
    assert first["kl"] == pytest.approx(0, abs=1e-9)
    assert second["kl"] > 1e-5
    assert max(first["sampler_gap"], second["sampler_gap"]) < 2e-4

    trained = trainer.network.logprobs(PROBE).detach()
    reference = trainer.policy.reference_logprobs(PROBE, 0.5)
    assert_close(reference, stock_logprobs(original, PROBE, 0.5).detach(), atol=1e-4, rtol=0)
    trainer.export(folder := Path("export"))
    loaded = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_close(stock_logprobs(loaded, PROBE).detach(), trained, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(folder).chat_template


def test_lora_gradients_equal_pefts_own():
    wide = {"hidden_size": 256, "intermediate_size": 4096, "initializer_range": 0.02}  # for the fast products
    trainer = grpo_trainer(objects(talkative_model(**wide)), lora_rank=4)
    trainer.train_step()
    stock = peft.get_peft_model(
        talkative_model(**wide), peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")
    )
    stock.base_model.model.load_state_dict(trainer.network.model.state_dict())
    trainer.network.logprobs(PROBE).sum().backward()
    stock_logprobs(stock, PROBE).sum().backward()
    expected = [each.grad for each in stock.parameters() if each.requires_grad]
    assert_close([each.grad for each in trainer.optimizer.weights.values()], expected, atol=1e-4, rtol=1e-4)


def test_under_lora_the_reference_is_no_second_copy():
    assert grpo_trainer(lora_rank=4).policy._frozen_copy is None


@pytest.mark.parametrize("variant", ["grpo", "dr-grpo", "dapo", "gspo", "rloo"])
@pytest.mark.parametrize("tokens", [1, 45])
def test_micro_batches_change_nothing(variant, tokens):
    metrics, gradient = first_gradient(variant=variant, lora_rank=0)
    split_figures, split_gradient = first_gradient(variant=variant, lora_rank=0, micro_batch_tokens=tokens)
    assert metrics["grad_norm"] > 0
    assert_close(split_gradient, gradient, atol=1e-5, rtol=1e-4)
    assert split_figures["loss"] == pytest.approx(metrics["loss"], abs=1e-6)


def flat_for_most(prompts, completion_ids):
    return [score if "!!!!" in prompt else 0.35 for prompt, score in zip(prompts, varying(completion_ids), strict=True)]


def test_groups_with_no_gradient_are_skipped_exactly():
    def two_steps(kl_coef):
        trainer = grpo_trainer(objects(reward=flat_for_most), kl_coef=kl_coef, lora_rank=0, prompts_per_step=8)
        gradients, trained, logprobs = watch_gradients(trainer), [], trainer.network.logprobs
        trainer.network.logprobs = lambda batch, temperature: trained.extend(batch) or logprobs(batch, temperature)
        trainer.train_step()
        return gradients, len(trained)

    (skipping, fewer), (computing, everything) = two_steps(0.0), two_steps(1e-30)
    assert 0 < fewer < everything == 32
    assert_close(skipping, computing)


def test_a_step_with_nothing_to_learn_still_moves_adam_on():
    scores = iter([varying, lambda ids: [0.0] * len(ids)])
    trainer = grpo_trainer(objects(reward=lambda completion_ids: next(scores)(completion_ids)), kl_coef=0)
    trainer.train_step()
    before = trainer.network.logprobs(PROBE)
    assert trainer.train_step().metrics["grad_norm"] == 0
    assert not torch.equal(trainer.network.logprobs(PROBE), before)


def test_dynamic_sampling_refills_the_step_with_groups_that_differ():
    trainer = grpo_trainer(
        objects(reward=flat_for_most), variant="dapo", seed=1, sampling_rounds=9, ignore_unfinished=False
    )
    trained, loss = [], trainer.loss
    trainer.loss = lambda batch: trained.extend(batch["advantages"].tolist()) or loss(batch)
    assert trainer.train_step().metrics["groups_with_signal"] < 1
    assert len(trained) == 12
    assert all(trained)


def test_dynamic_sampling_gives_up_when_no_group_differs():
    trainer = grpo_trainer(objects(reward=lambda completions: [1] * len(completions)), variant="dapo")
    assert trainer.train_step().metrics["grad_norm"] == 0
    assert trainer.prompts_used == 4 * 3


def test_passes_and_minibatches_down_to_one_row_stay_finite():
    trainer = grpo_trainer(passes=2, minibatches=12)
    gradients = watch_gradients(trainer)
    assert math.isfinite(trainer.train_step().metrics["loss"])
    assert len(gradients) == 24


def test_with_no_penalty_the_kl_is_still_measured():
    first, second = (line["kl"] for line in read_lines(run_grpo(kl_coef=0).path / "metrics.jsonl"))
    assert first < 1e-9 < 1e-4 < second


def test_the_stop_token_is_trained_on_when_it_is_also_the_pad():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model = tiny_model(pad_token_id=2)
    given = objects(model, reward="finished", tokenizer=tokenizer)
    run = run_grpo(given, lora_rank=0, steps=15, prompts_per_step=8, max_new_tokens=4, kl_coef=0)
    finished = [line["finished"] for line in read_lines(run.path / "metrics.jsonl")]
    assert finished[0] < 0.3 < 0.9 < finished[-1]


@pytest.mark.parametrize("raw_text", [False, True])
@pytest.mark.parametrize("text", ["Hi", "<s>Hi"])
def test_a_prompt_starts_with_exactly_one_bos(raw_text, text):
    tokens = ChatFormat(tiny_tokenizer(), raw_text).prompt(Example("", [{"role": "user", "content": text}]), 99)
    assert tokens[0] == 1 != tokens[1]


def test_training_uses_the_sampled_ids_even_where_text_would_lose_them():
    trainer = grpo_trainer(prompts_per_step=20, max_new_tokens=30)
    samples = [sample for group in trainer.rollout() for sample in group]
    assert any(3 in sample.tokens and "<unk>" not in sample.text for sample in samples)
    assert [each.tokens for each in Batch.of(samples).sequences] == [sample.tokens for sample in samples]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_dropout_never_enters_a_ratio(family):
    model = talkative_model(family, attention_dropout=0.5, resid_pdrop=0.5, hidden_dropout=0.5).train()
    if family == "llama":
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False))
    metrics, _ = first_gradient(objects(model), activation_checkpointing=True)
    assert metrics["sampler_gap"] < 1e-4
    assert metrics["kl"] < 1e-9


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_activation_checkpointing_changes_no_rollout_and_no_gradient(lora_rank):
    plain, lean = (run_grpo(lora_rank=lora_rank, activation_checkpointing=on).path for on in (False, True))
    assert read_lines(plain / "samples.jsonl") == read_lines(lean / "samples.jsonl")
    assert without_times(read_lines(plain / "metrics.jsonl")) == without_times(read_lines(lean / "metrics.jsonl"))


def test_a_step_that_is_not_finite_never_reaches_the_weights():
    optimizer = grpo_trainer().optimizer
    before = copy.deepcopy(optimizer.state_dict())

    def bad_step():
        weight = next(iter(optimizer.weights.values()))
        weight.grad = torch.full_like(weight, torch.inf)
        return optimizer.step(1.0)

    assert not math.isfinite(bad_step())
    bad_step()
    with pytest.raises(RunStopped, match="not finite"):
        bad_step()
    assert_close(optimizer.state_dict()["weights"], before["weights"], atol=0, rtol=0)
    assert not optimizer.adamw.state


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_small_updates_to_a_bf16_model_are_not_rounded_away(by_path, dtype):
    model = talkative_model().bfloat16()
    trainer = grpo_trainer(objects(save_model("bf16", model) if by_path else model), lora_rank=0, dtype=dtype)
    weight = trainer.network.model.model.norm.weight
    for _ in range(100):
        weight.grad = torch.full_like(weight, 0.1)
        trainer.optimizer.step(1e-6)
    assert weight[0].item() == pytest.approx(0.9999, abs=3e-6)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bfloat16_trains_with_a_small_sampler_gap(lora_rank):
    metrics, gradient = first_gradient(
        objects(talkative_model(initializer_range=0.05)), dtype="bfloat16", lora_rank=lora_rank
    )
    assert metrics["kl"] == 0
    assert metrics["sampler_gap"] < 0.05
    assert {each.dtype for each in gradient.values()} == {torch.float32}


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_starting_from_an_adapter_the_reference_is_the_adapted_model(lora_rank, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "base"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("adapter")
    trainer = grpo_trainer(objects("adapter") | {"tokenizer": None}, lora_rank=lora_rank)
    assert trainer.train_step().metrics["kl"] < 1e-9
    assert_close(trainer.policy.reference_logprobs(PROBE), stock_logprobs(adapted, PROBE).detach())


def test_a_model_object_is_left_as_it_was():
    model = talkative_model()
    run_grpo(objects(model), lora_rank=0)
    assert_close(stock_logprobs(model, PROBE), stock_logprobs(talkative_model(), PROBE), atol=0, rtol=0)


def test_a_completion_stops_where_the_context_ends():
    given = objects(tiny_model("gpt2", max_position_embeddings=24), data=[{"prompt": "x" * 14}, {"prompt": "y"}])
    samples = read_lines(run_grpo(given).path / "samples.jsonl")
    assert max(row["tokens"] for row in samples if row["prompt"] != "y") == 4
