"""What a model sees of a row and is trained on, with real chat templates, and what its export does."""

import datetime
import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from benchmarks.tiny import tiny_model
from rlhf.data.intake import read_examples
from rlhf.data.table import ExampleTable
from rlhf.model.chat import format as chat
from rlhf.model.chat import views
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from tests.helpers import read_lines
from tests.rlhf.support import EXACT, save_model
from tests.rlhf.templates import (
    ANSWERED,
    ASKED,
    CALLED,
    FORMS,
    RESULT,
    TEMPLATES,
    TOOLS,
    call,
    model_folder,
    says,
    tokenizer_for,
)

PAIRS = [{"prompt": f"{n} + 2?", "chosen": str(n + 2), "rejected": "No idea."} for n in range(4)]


def preview(template, *rows, **options):
    return list(rlhf.read_data(rlhf.PreviewConfig(model=model_folder(template), **options), data=rows))


def train(stage, folder, rows, **settings):
    """One step that changes nothing, unless the settings say otherwise. The rows are evaluated on too."""
    config = {"sft": rlhf.SFTConfig, "dpo": rlhf.DPOConfig, "reward": rlhf.RewardConfig}[stage]
    settings = {"model": folder, "steps": 1, "lr": 0, "max_length": 4096} | EXACT | settings
    return getattr(rlhf, stage)(config(**settings), data=rows, eval_data=rows)


def first_scores(run, when="before"):
    return read_lines(run.path / f"evaluation/{when}.jsonl")[0]["scores"]


@torch.no_grad()
def stock_loss(folder, messages, **options):
    """Of the last message."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)["input_ids"])
    tokens = tokenizer.apply_chat_template(messages, return_tensors="pt", **options)["input_ids"]
    return functional.cross_entropy(model(tokens).logits[0, start - 1 : -1], tokens[0, start:], reduction="sum").item()


@pytest.mark.parametrize("form", ["reasoning", "call", "call with text", "arguments"])
def test_the_loss_is_stock_transformers_on_the_whole_row(form):
    folder, row = model_folder("qwen3"), FORMS[form]
    expected = stock_loss(folder, row["messages"], tools=row.get("tools"), **row.get("chat_template_kwargs", {}))
    assert first_scores(train("sft", folder, [row]))["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_tools_result_is_outside_the_loss():
    (line,) = preview("qwen2_5", FORMS["result"])
    called = '<tool_call>\n{"name": "tide", "arguments": {"harbour": "Zoban"}}\n</tool_call><|im_end|>\n'
    assert line["trained"] == [called, "Zanswer<|im_end|>\n"]
    assert "<tool_response>\nZresult" in line["text"]


def test_a_template_with_no_tools_is_replaced_and_the_export_has_the_new_one(capsys):
    run = train("sft", model_folder("smollm2"), [FORMS["call"]])
    assert "leaves out the tools and the tool calls. Using TRL's ChatML training" in capsys.readouterr().err
    messages = FORMS["call"]["messages"]
    assert first_scores(run)["loss"] == pytest.approx(stock_loss(run.model, messages, tools=TOOLS), rel=1e-5)
    exported, own = AutoTokenizer.from_pretrained(run.model), tokenizer_for("smollm2")
    assert "Zschema" in exported.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert exported.apply_chat_template([ASKED, ANSWERED]) == own.apply_chat_template([ASKED, ANSWERED])


def test_a_row_that_no_template_can_hold_is_refused_until_one_is_given():
    with pytest.raises(rlhf.UserError, match=r"leaves out the tools and the tool calls.*`chat_template`"):
        preview("gemma3", FORMS["call"])
    (line,) = preview("gemma3", FORMS["call"], chat_template=str(TEMPLATES["qwen2_5"]))
    assert "Zoban" in line["trained"][0]


TOOL_PAIR = {"prompt": [ASKED], "chosen": [CALLED, RESULT, ANSWERED], "rejected": "Zguess", "tools": TOOLS}


def test_dpo_sums_a_replys_turns_and_leaves_out_the_results():
    folder = model_folder("qwen2_5")
    run = train("dpo", folder, [TOOL_PAIR], lr=1e-2, beta=1)

    def gain(*reply):
        before, after = (stock_loss(each, [ASKED, *reply], tools=TOOLS) for each in (folder, run.model))
        return before - after

    scores = first_scores(run, "after")
    assert scores["chosen"] == pytest.approx(gain(CALLED) + gain(CALLED, RESULT, ANSWERED), abs=1e-2)
    assert scores["rejected"] == pytest.approx(gain(says("assistant", "Zguess")), abs=1e-2)
    assert scores["chosen"] > 1


def test_a_reward_model_reads_calls_and_results():
    run = train("reward", model_folder("smollm2"), [TOOL_PAIR], lr=1e-2)
    tokenizer, messages = AutoTokenizer.from_pretrained(run.model), [ASKED, *TOOL_PAIR["chosen"]]
    inputs = tokenizer.apply_chat_template(messages, tools=TOOLS, return_tensors="pt")
    assert all(word in tokenizer.decode(inputs["input_ids"][0]) for word in ("Zschema", "Zoban", "Zresult"))
    expected = AutoModelForSequenceClassification.from_pretrained(run.model)(**inputs).logits.item()
    assert expected != 0
    assert first_scores(run, "after")["chosen"] == pytest.approx(expected, abs=1e-4)


def test_a_turn_with_a_weight_of_0_is_context_only():
    messages = [says("user", "Hi"), says("assistant", "Go away.", weight=0), ASKED, ANSWERED | {"weight": 1}]
    (line,) = preview("smollm2", {"messages": messages})
    assert "Go away." in line["text"]
    assert line["trained"] == ["Zanswer<|im_end|>\n"]


def test_a_reply_continues_a_prefill():
    row = {"prompt": [ASKED, says("assistant", '{"value":')], "chosen": " 3}", "rejected": " 4}"}
    assert preview("smollm2", row, trainer="grpo")[0]["text"].endswith('<|im_start|>assistant\n{"value":')
    chosen, rejected = preview("smollm2", row, trainer="dpo")
    assert chosen["text"].endswith('<|im_start|>assistant\n{"value": 3}<|im_end|>\n')
    assert (chosen["trained"], rejected["trained"]) == ([" 3}<|im_end|>\n"], [" 4}<|im_end|>\n"])


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "smollm2"])
def test_a_prefill_may_begin_the_reasoning(template):
    row = {"prompt": [ASKED, says("assistant", "<think>\nLet me")], "completion": " see</think>\n\n5"}
    (rollout,), (line,) = preview(template, row, trainer="grpo"), preview(template, row)
    assert rollout["text"].endswith("<|im_start|>assistant\n<think>\nLet me")
    assert rollout["text"] + line["trained"][0] == line["text"]
    assert "".join(line["trained"][0].split()) == "see</think>5<|im_end|>"


def test_fields_and_arguments_that_the_template_ignores_are_named(capsys):
    preview("smollm2", {"messages": [ASKED | {"name": "Ada", "mood": 1}, ANSWERED], "chat_template_kwargs": {"x_y": 1}})
    told = capsys.readouterr().err.rpartition("The chat template does not use")[2]
    assert all(part in told for part in ("field 'name'", "field 'mood'", "argument 'x_y'"))


def test_a_formatted_prompt_is_not_formatted_again():
    prompt = "<|im_start|>user\n0 + 2?<|im_end|>\n<|im_start|>assistant\n"
    (line,) = preview("qwen2_5", {"prompt": prompt, "completion": "2"})
    assert (line["text"], line["trained"]) == (f"{prompt}2<|im_end|>\n", ["2<|im_end|>\n"])
    with pytest.raises(rlhf.UserError, match="formatted already"):
        preview("qwen2_5", {"prompt": prompt, "completion": "2"}, prompt_suffix="Box it.")


def test_sft_starts_where_a_reasoning_models_rollout_does():
    (line,) = preview("deepseek_r1_distill", FORMS["plain"])
    assert line["text"].endswith("<｜Assistant｜><think>\n\n</think>\n\nZanswer<｜end▁of▁sentence｜>")


def test_a_system_prompt_that_has_no_role_starts_the_first_message():
    assert "<start_of_turn>user\nZrules\n\nZquestion<end_of_turn>" in preview("gemma", FORMS["system"])[0]["text"]


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("glm4moe", {"<|user|>", "<|observation|>"}),
        ("glm4_7", {"<|user|>", "<|observation|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("inkling", {"<|content_model_end_sampling|>"}),
        ("phi4_mini", {"<|end|>"}),
    ],
)
def test_the_export_stops_where_a_turn_ends(template, stops):
    exported = train("sft", model_folder(template), [FORMS["plain"]]).model
    ids = json.loads((exported / "generation_config.json").read_text())["eos_token_id"]
    assert set(tokenizer_for(template).convert_ids_to_tokens(ids)) == stops | {"</s>"}


def test_a_resumed_run_keeps_its_date_and_a_reward_model_keeps_it_for_good(monkeypatch):
    def on(day):
        class Date(datetime.date):
            today = classmethod(lambda cls: cls(2020, 1, day))

        monkeypatch.setattr(chat, "datetime", type("datetime", (), {"date": Date}))

    folder = model_folder("llama3_2")
    for day in (1, 2):
        on(day)
        run = train("dpo", folder, PAIRS, steps=day, epochs=2, out="dpo", resume=True)
    assert [first_scores(run, "after")[side] for side in ("chosen", "rejected")] == pytest.approx([0, 0], abs=1e-4)
    exported = AutoTokenizer.from_pretrained(train("reward", folder, PAIRS).model)
    assert "Today Date: 02 Jan 2020" in exported.apply_chat_template([ASKED], tokenize=False)


def test_a_reward_gets_the_answer_without_its_channels_name():
    rows, seen = [{"prompt": "Is it?", "completion": "Yes"}], []
    run = train("sft", model_folder("gptoss"), rows, lora_rank=0, lr=2e-2, steps=30, epochs=30)
    rlhf.evaluate(
        rlhf.EvalConfig(model=str(run.model), max_new_tokens=20),
        data=rows,
        reward=lambda completions, **_: seen.extend(completions) or [0] * len(completions),
    )
    assert set(seen) == {"Yes"}


def test_lora_can_learn_an_end_of_turn_that_the_base_model_never_saw():
    tokenizer = tokenizer_for("qwen2_5")
    model = tiny_model(vocab_size=len(tokenizer) + 30)
    model.lm_head.weight.data[260:] = 1e-5 * torch.randn(len(tokenizer) - 230, 32)  # the control tokens, and spares
    rows = [{"prompt": "Hi", "completion": "Yo"}]
    run = train("sft", save_model("base", model, tokenizer), rows, lr=2e-2, steps=30, epochs=30)
    config = rlhf.EvalConfig(model=str(run.model), max_new_tokens=4)
    assert rlhf.evaluate(config, data=rows, reward="finished")["finished"] == 1


WORD = st.builds(lambda: "WORD")
TEXT = st.one_of(
    WORD,
    st.tuples(st.text('aé天 \n"{}\\<', max_size=5), WORD).map("".join),
    st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": WORD}), min_size=1, max_size=2),
)
REASONING = st.sampled_from([{}, {"reasoning_content": "WORD"}, {"thinking": "WORD"}, {"reasoning": "WORD"}])
REPLY = st.builds(lambda text, reasoning: [says("assistant", text, **reasoning)], TEXT, REASONING)
USE_OF_A_TOOL = st.builds(
    lambda text, result: [says("assistant", text, tool_calls=[call("WORD")]), RESULT | {"content": result}],
    st.sampled_from(["", None, "WORD"]),
    TEXT,
)
EXCHANGE = st.builds(
    lambda text, tool, reply: [says("user", text), *tool, *reply], TEXT, st.just([]) | USE_OF_A_TOOL, REPLY
)


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_5_nothink", "glm4moe", "gptoss", "llama3_2", "gemma"])
@given(st.lists(TEXT, max_size=1), st.lists(EXCHANGE, min_size=1, max_size=3))
def test_no_text_in_a_message_disappears(template, systems, exchanges):
    messages = [says("system", text) for text in systems] + [message for each in exchanges for message in each]
    numbers = iter(range(1000))
    numbered = re.sub("WORD", lambda _: f"Z{next(numbers)}Z", json.dumps(messages))
    table = ExampleTable.of(read_examples(rlhf.DataConfig(), "completions", [{"messages": json.loads(numbered)}]))
    try:
        chat_format, _ = cover(ChatFormat(tokenizer_for(template)), views.SFT, table)
    except rlhf.UserError:
        assert "tool_calls" in numbered
        assert template in ("gptoss", "llama3_2", "gemma")
        return
    seen = "".join(chat_format.decode(turn.prompt + turn.tokens) for turn in views.demonstration(chat_format, table[0]))
    assert set(re.findall(r"Z\d+Z", seen)) == set(re.findall(r"Z\d+Z", numbered))
