"""Other people's adapters and architectures give stock PEFT's and transformers' numbers, or a true error."""

import json
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import rlhf
from benchmarks.tiny import FAST_FAMILIES, STOCK_FAMILIES, tiny_model, tiny_tokenizer
from classic.runtime.system.seeding import seeded
from tests.helpers import read_lines
from tests.rlhf.support import EXACT, pairs, save_model

TOKENS = torch.tensor([[1, 9, 40, 7, 66, 21]])
QV = ["q_proj", "v_proj"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, as these adapters are made


def exported(source):
    """After a step that changes nothing."""
    config = rlhf.SFTConfig(model=str(source), steps=1, lr=0, eval_limit=0, **EXACT)
    return rlhf.sft(config, data=[{"prompt": "Hi", "completion": "Yo"}]).model


def save_adapter(base, config, auto_class=AutoModelForCausalLM, added_tokens=0):
    model, tokenizer = auto_class.from_pretrained(Path(base).resolve()), tiny_tokenizer()
    with seeded(1):
        if added_tokens:
            tokenizer.add_tokens([f"<|{number}|>" for number in range(added_tokens)])
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        adapted = peft.get_peft_model(model, config).eval()
        for weight in adapted.parameters():
            weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    save_model("adapter", adapted, tokenizer)
    return adapted


def change_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "added_tokens"),
    [
        (peft.LoraConfig(target_modules=QV, use_dora=True, use_rslora=True), 0),
        (peft.LoraConfig(target_modules=[*QV, "lm_head"]), 0),
        (peft.LoraConfig(target_modules=[*QV, "embed_tokens"]), 0),
        (peft.LoraConfig(target_modules=QV, modules_to_save=["lm_head"]), 0),
        (peft.LoraConfig(target_modules=QV, modules_to_save=["embed_tokens", "lm_head"]), 2),
        (peft.LoraConfig(target_modules=QV, trainable_token_indices=[9, 100, 101]), 2),
        (peft.IA3Config(), 0),
    ],
    ids=["dora", "tied head", "tied embeddings", "saved head", "added tokens", "trainable tokens", "ia3"],
)
def test_an_adapter_exports_as_the_model_that_peft_runs(config, added_tokens):
    base = save_model("base", tiny_model(tie_word_embeddings=True))
    expected = save_adapter(base, config, added_tokens=added_tokens)(input_ids=TOKENS).logits
    assert_close(AutoModelForCausalLM.from_pretrained(exported("adapter"))(TOKENS).logits, expected, atol=1e-4, rtol=0)


def save_multimodal(family, text, **settings):
    text = {name: value for name, value in vars(tiny_model().config).items() if "size" in name or "num_" in name} | text
    with seeded(0):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, text_config=text, **settings))
    return save_model(family, model)


def qwen_with_vision():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "eos_token_id": 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    return save_multimodal("qwen3_5", text, vision_config=vision)


def test_an_adapter_made_with_the_vision_tower_in_place():
    adapted = save_adapter(qwen_with_vision(), peft.LoraConfig(target_modules=QV), AutoModelForImageTextToText)
    found = AutoModelForImageTextToText.from_pretrained(exported("adapter"))(input_ids=TOKENS).logits
    assert_close(found, adapted(input_ids=TOKENS).logits, atol=1e-4, rtol=0)


def test_a_vision_tower_that_is_left_behind_is_named(capsys):
    exported(qwen_with_vision())
    assert "as a Qwen3_5ForCausalLM with no vision tower" in capsys.readouterr().err


def test_a_multimodal_export_has_its_processors_files():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    folder = save_multimodal("gemma3", {"head_dim": 8}, vision_config=vision, mm_tokens_per_image=4)
    Path(folder, "preprocessor_config.json").write_text('{"size": 28}')
    assert (exported(folder) / "preprocessor_config.json").read_text() == '{"size": 28}'


def test_adapters_that_cannot_be_used_say_why():
    def refusal():
        with pytest.raises(rlhf.UserError) as raised:
            exported("adapter")
        assert "connection" not in str(raised.value)
        return str(raised.value)

    base = save_model("base")
    save_adapter(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "prompt tuning adapter cannot be merged" in refusal()
    save_adapter(base, peft.LoraConfig(target_modules=QV))
    save_model("base", tiny_model(num_hidden_layers=3))
    assert "does not fit" in refusal()
    change_json("base/config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert f"The adapter's base, {Path(base).resolve()}, is one" in refusal()


def test_frozen_experts_are_named(capsys):
    exported(save_model("moe", tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)))
    assert "experts, which stay frozen" in capsys.readouterr().err


@pytest.mark.parametrize("family", [*FAST_FAMILIES, *STOCK_FAMILIES])
def test_any_decoder_can_be_a_reward_model(family):
    folder = save_model(family, tiny_model(family))
    run = rlhf.reward(rlhf.RewardConfig(model=folder, steps=1, lr=1e-2, **EXACT), data=pairs(20))
    row = read_lines(run.path / "evaluation/after.jsonl")[0]
    messages = [*row["prompt"], {"role": "assistant", "content": row["chosen"]}]
    tokens = AutoTokenizer.from_pretrained(run.model).apply_chat_template(messages, return_tensors="pt")["input_ids"]
    stock = AutoModelForSequenceClassification.from_pretrained(
        run.model, trust_remote_code=True, attn_implementation="eager"
    )
    (ours,) = rlhf.score(rlhf.ScoreConfig(**EXACT), data=[{"messages": messages}], reward=str(run.path))
    assert row["scores"]["chosen"] != 0
    assert [stock(tokens).logits.item(), ours["reward"]] == pytest.approx([row["scores"]["chosen"]] * 2, abs=1e-4)
