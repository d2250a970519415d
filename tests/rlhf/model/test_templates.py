"""Every chat template that TRL ships, with every form of row, against stock `apply_chat_template`."""

import json
import re
from contextlib import suppress

import pytest

import rlhf
from rlhf.data.intake import read_examples
from rlhf.data.table import ExampleTable
from rlhf.model.chat import views
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from tests.rlhf.templates import ASKED, FORMS, TEMPLATES, says, tokenizer_for

WITH_TOOLS = {form for form, row in FORMS.items() if "tools" in row}
# Families whose templates have a place for tools. With any other, such rows may be refused.
KNOW_TOOLS = ("qwen", "smollm2", "glm", "gemma4", "nemotron", "laguna", "minicpm", "deepseekv4")


def stock(tokenizer, messages, row, **options):
    options |= {"tools": row.get("tools")} | row.get("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def check_against_stock(template, row):
    table = ExampleTable.of(read_examples(rlhf.DataConfig(), "completions", [row]))
    chat_format, _ = cover(ChatFormat(tokenizer_for(template)), views.SFT, table)
    exported, turns = chat_format.tokenizer, views.demonstration(chat_format, table[0])
    last, trained = turns[-1], [exported.decode(turn.tokens) for turn in turns]
    ours = last.prompt + last.tokens

    if "messages" in row:
        messages = row["messages"]
        rollout = stock(exported, messages[:-1], row, add_generation_prompt=True)
    else:
        messages = [ASKED, says("assistant", row["prompt"][-1]["content"] + row["completion"])]
        rollout = stock(exported, row["prompt"], row, continue_final_message=True)
    assert last.prompt == rollout == chat_format.prompt(table[0], 10**6)

    # They may differ only where stock's text would not follow a rollout's prompt, or would not end in a stop token.
    whole = stock(exported, messages, row)
    if whole[: len(rollout)] == rollout and all(word in exported.decode(whole) for word in words_of(row)):
        stops = exported.decode(whole).rstrip().endswith(tuple(chat_format.stop_tokens))
        assert ours == whole if stops else ours in (whole[: len(ours)], [*whole, exported.eos_token_id])

    assert all(word in exported.decode(ours) for word in words_of(row))
    by_assistant = words_of([message for message in row.get("messages", ()) if message["role"] == "assistant"])
    assert words_of(trained) == (by_assistant or words_of(row["completion"]))
    for span in trained:
        assert span.rstrip().endswith(tuple(chat_format.stop_tokens))
        assert not words_of(re.split("|".join(map(re.escape, chat_format.stop_tokens)), span)[1:])


def words_of(value):
    return set(re.findall("Z[a-z]+", json.dumps(value)))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_row_is_rendered_as_stock_renders_it_or_refused(template):
    rendered = set()
    for form, row in FORMS.items():
        with suppress(rlhf.UserError):
            check_against_stock(template, row)
            rendered.add(form)
    assert FORMS.keys() - rendered <= (set() if template.startswith(KNOW_TOOLS) else WITH_TOOLS)
