"""Nothing in a row is lost unsaid: its messages' fields, its marks of quality, its columns and its characters."""

import json
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.cli import main
from rlhf.data import files
from tests.helpers import write_lines
from tests.rlhf.templates import TOOLS, says


def read(data, trainer=None, **options):
    return list(rlhf.read_data(rlhf.PreviewConfig(trainer=trainer, **options), data=data))


def chat(*texts):
    return [says(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]


TIDE = {"name": "tide", "arguments": {"harbour": "Oban"}}
CALLED = says("assistant", "", tool_calls=[{"type": "function", "function": TIDE}])
SCHEMA = TOOLS[0]["function"]
WITH_A_CALL = {
    "transformers": {"messages": [says("user", "When?"), CALLED, says("tool", "Noon"), says("assistant", "At noon.")]},
    "OpenAI": {
        "messages": [
            says("user", "When?"),
            says("assistant", None, tool_calls=[{"function": TIDE | {"arguments": json.dumps(TIDE["arguments"])}}]),
            says("tool", "Noon"),
            says("assistant", "At noon."),
        ]
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "When?"},
            {"from": "function_call", "value": json.dumps(TIDE)},
            {"from": "observation", "value": "Noon"},
            {"from": "gpt", "value": "At noon."},
        ],
        "tools": json.dumps([SCHEMA]),
    },
    "Anthropic": {
        "messages": [
            says("user", "When?"),
            says("assistant", [{"type": "tool_use", "name": "tide", "input": TIDE["arguments"]}]),
            says("user", [{"type": "tool_result", "content": "Noon"}]),
            says("assistant", [{"type": "text", "text": "At noon."}]),
        ],
        "tools": [{"name": "tide", "description": SCHEMA["description"], "input_schema": SCHEMA["parameters"]}],
    },
}


@pytest.mark.parametrize("form", WITH_A_CALL)
def test_each_providers_tool_calls_are_read_alike(form):
    prompt = [says("user", "When?"), CALLED, says("tool", "Noon")]
    assert read([{"tools": TOOLS} | WITH_A_CALL[form]]) == [
        {"prompt": prompt, "completion": "At noon.", "tools": TOOLS}
    ]


def test_a_call_is_a_reply_in_a_pair_and_needs_no_text():
    (row,) = read([{"prompt": "When?", "chosen": [CALLED], "rejected": "About noon."}])
    assert (row["chosen"], row["rejected"]) == ([CALLED], "About noon.")
    assert read([{"messages": [says("user", "When?"), CALLED]}])[0]["completion"] == [CALLED]


def test_hermes_tools_and_results_are_not_written_twice():
    listing = says("system", f"<tools>{json.dumps(TOOLS)}</tools>")
    results = says("tool", "<tool_response>\nNoon\n</tool_response>\n<tool_response>\nDusk\n</tool_response>")
    (row,) = read([{"messages": [listing, *chat("When?"), CALLED, results], "tools": TOOLS}], "grpo")
    assert row["prompt"][-2:] == [says("tool", "Noon"), says("tool", "Dusk")]
    assert "tools" not in row


def test_xlams_parameters_become_a_schema():
    flat = SCHEMA | {"parameters": SCHEMA["parameters"]["properties"]}
    assert read([{"prompt": "When?", "chat_template_kwargs": {"tools": [flat]}}])[0]["tools"] == TOOLS


@pytest.mark.parametrize("arguments", ['{"a": 1', "{'a': {1, 2}}"])
def test_broken_arguments_are_not_learned(arguments):
    reply = says("assistant", "", tool_calls=[{"name": "f", "arguments": arguments}])
    with pytest.raises(rlhf.UserError, match="arguments that are not valid JSON"):
        read([{"messages": [*chat("When?"), reply]}])


def test_arrow_adds_no_arguments_to_a_call():
    other = says("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}])
    rows = [{"messages": [says("user", "When?"), reply]} for reply in (CALLED, other)]
    assert [row["completion"] for row in read(datasets.Dataset.from_list(rows))] == [[CALLED], [other]]


def test_a_job_description_gives_each_row_its_tools():
    Path("job_description.json").write_text(json.dumps({"task_description": "Route.", "tools": TOOLS}))
    answer = json.dumps({"name": "tide", "parameters": TIDE["arguments"]})
    write_lines("train.jsonl", [{"question": json.dumps(chat("When?")), "answer": answer}])
    expected = {"prompt": [says("system", "Route."), *chat("When?")], "completion": [CALLED], "tools": TOOLS}
    assert read(".", "sft") == [expected]


@pytest.mark.parametrize("key", ["text", "value", "content"])
def test_text_parts_are_their_text(key):
    messages = [message | {"content": [{"type": "text", key: message["content"]}]} for message in chat("Name", "Plum")]
    assert read([{"messages": messages}]) == [{"prompt": chat("Name"), "completion": "Plum"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("<image>What is it?", "A cat"), "images": ["cat.png"]},
        {"messages": chat([{"type": "image_url", "image_url": {"url": "cat.png"}}], "A cat")},
        {"messages": chat([{"type": "text"}], "A cat")},
    ],
)
def test_what_is_not_text_is_refused(row):
    with pytest.raises(rlhf.UserError, match="Only text can be trained on"):
        read([row])


def test_a_prefill_stays_in_the_prompt():
    prompt = chat("As JSON?", '{"value":')
    assert read([{"prompt": prompt}]) == [{"prompt": prompt}]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"label": True}, {"label": False}),
        ({"label": "TRUE"}, {"label": "FALSE"}),
        ({"kto_tag": 1}, {"kto_tag": 0}),
        ({"weight": 1}, {"weight": 0}),
        ({"weight": True}, {"weight": False}),
        ({"label": True, "text": "Hi Hello."}, {"label": False, "text": "Hi Go away."}),
    ],
)
def test_rows_marked_as_bad_are_not_imitated(good, bad, capsys):
    rows = [{"prompt": "Hi", "completion": "Hello."} | good, {"prompt": "Hi", "completion": "Go away."} | bad]
    assert [row["completion"] for row in read(rows, "sft")] == ["Hello."]
    assert "Dropped 1 rows marked as bad" in capsys.readouterr().err


def test_a_label_of_0_has_to_be_explained():
    rows = [{"prompt": "Hi", "completion": text, "label": label} for text, label in (("a", 1), ("b", 0))]
    with pytest.raises(rlhf.UserError, match="thumbs down or a class"):
        read(rows)
    assert [len(read(rows, columns=[meaning])) for meaning in ("thumbs=label", "label=")] == [1, 2]


def test_sft_learns_the_winner_and_nothing_from_a_tie(capsys):
    contest = {"prompt": "Hi", "response_a": "a", "response_b": "b"}
    rows = read([contest | {"winner": "model_b"}, contest | {"winner": "tie (bothbad)"}], "sft")
    assert [row["completion"] for row in rows] == ["b"]
    assert "Dropped 1 ties" in capsys.readouterr().err


def test_a_pair_that_is_marked_as_a_tie_or_as_bad_is_dropped():
    unwanted = [PAIR | {"status": "tie"}, PAIR | {"chosen": [says("assistant", "An elm.", weight=0)]}]
    assert read([*unwanted, PAIR]) == [PAIR]


@pytest.mark.parametrize("choices", [["Oak", "Van"], {"text": ["Oak", "Van"], "label": ["A", "B"]}])
def test_choices_join_a_question_that_lacks_them(choices):
    assert read([{"question": "A tree?", "choices": choices}])[0]["prompt"] == chat("A tree?\n\nA. Oak\nB. Van")
    assert read([{"question": "Oak or Van?", "choices": choices}])[0]["prompt"] == chat("Oak or Van?")
    with pytest.raises(rlhf.UserError, match="not one of the choices' letters"):
        read([{"question": "A tree?", "choices": choices, "answer": 0}], "sft")


def test_passages_and_lists_of_answers():
    row = {"question": "Who?", "context": ["Ada ran.", "Bo sat."], "answers": {"text": ["Ada"], "answer_start": [0]}}
    assert read([row], "sft") == [{"prompt": chat("Who?\n\nAda ran.\n\nBo sat."), "completion": "Ada"}]


@pytest.mark.parametrize(
    "row",
    [
        {"system": [{"type": "text", "text": "Rules"}], "prompt": "Hi"},
        {"prompt": "Hi", "messages": [says("system", "Rules"), *chat("Hi", "Yo")]},
        {"systemInstruction": "Rules", "contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
    ],
)
def test_a_system_prompt_is_found(row):
    assert read([row], "grpo")[0]["prompt"] == [says("system", "Rules"), *chat("Hi")]


def test_a_prompt_that_the_replies_repeat_is_asked_once():
    row = {"instruction": "Add", "input": "1 2", "chosen": chat("Add\n1 2", "3"), "rejected": chat("Add\n1 2", "4")}
    assert read([row])[0]["prompt"] == chat("Add\n1 2")


def test_a_body_comes_before_its_question():
    assert read([{"Question": "How many?", "Body": "Nine melons."}])[0]["prompt"] == chat("Nine melons.\n\nHow many?")


def test_sft_learns_the_solution_and_not_the_bare_answer(capsys):
    assert read([{"problem": "3²?", "solution": "3 × 3 = 9", "answer": "9"}], "sft")[0]["completion"] == "3 × 3 = 9"
    assert "from the columns 'problem', 'solution' (other columns: 'answer')" in capsys.readouterr().err


def test_a_file_that_is_passed_over_is_named(capsys):
    for name in ("train.jsonl", "train_2.jsonl"):
        write_lines(name, [{"prompt": name}])
    assert read(".") == [{"prompt": chat("train.jsonl")}]
    assert "Not read, as neither the training nor the test split: train_2.jsonl" in capsys.readouterr().err


def test_a_reward_function_gets_a_column_under_its_own_name():
    def exact(completions, **kwargs):
        return [float(reply == gold) for reply, gold in zip(completions, kwargs["Answer"], strict=True)]

    rows = [{"Question": "?", "completion": "4", "Answer": gold} for gold in "45"]
    assert list(rlhf.score(rlhf.ScoreConfig(), data=rows, reward=exact)) == [{"reward": 1}, {"reward": 0}]


PAIR = {"prompt": chat("A tree?"), "chosen": "An oak.", "rejected": "A van."}
RANKED = [{"role": "assistant", "text": text, "rank": rank} for text, rank in (("A van.", 1), ("An oak.", 0))]
LAYOUTS = {
    "OpenAssistant": {"prompt": {"role": "prompter", "text": "A tree?", "replies": RANKED}},
    "HelpSteer3": {"context": chat("A tree?"), "response1": "A van.", "response2": "An oak.", "overall_preference": 3},
    "ms-swift": {"messages": chat("A tree?", "An oak."), "rejected_response": "A van."},
    "Kaggle's arena": {"prompt": '["A tree?"]', "response_a": '["A van."]', "response_b": '["An oak."]'}
    | {"winner_model_a": "0", "winner_model_b": "1", "winner_tie": "0"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_projects_pairs(layout):
    assert read([LAYOUTS[layout]]) == [PAIR]


def test_geminis_conversations():
    contents = [{"role": role, "parts": [{"text": text}]} for role, text in (("user", "A tree?"), ("model", "An oak."))]
    assert read([{"contents": contents}]) == [{"prompt": chat("A tree?"), "completion": "An oak."}]


def test_a_chat_that_ends_with_the_user_keeps_its_answered_turns(capsys):
    rows = read([{"messages": chat("Hi", "Hello")}, {"messages": chat("A tree?", "An oak.", "Thanks")}])
    assert [row["completion"] for row in rows] == ["Hello", "An oak."]
    assert "In 1 row, the messages after the assistant's last are left off" in capsys.readouterr().err


def test_plain_text_and_pairs_with_no_prompt():
    Path("tales.txt").write_text("Once\n\nTwice\n")
    assert [row["completion"] for row in read("tales.txt")] == ["Once", "Twice"]
    assert read([{"chosen": "a", "rejected": "b"}]) == [{"prompt": chat(""), "chosen": "a", "rejected": "b"}]


@pytest.mark.parametrize("order", [1, -1])
def test_one_pair_may_not_lack_the_prompt_that_others_have(order):
    with pytest.raises(rlhf.UserError, match=r"row 2: this row has (a|no) prompt"):
        read([PAIR, {"chosen": "a", "rejected": "b"}][::order])


def test_a_few_unusable_rows_are_counted_and_many_are_an_error(capsys):
    def rows(empty):
        return [{"prompt": "" if number < empty else "?", "completion": "!"} for number in range(100)]

    assert len(read(rows(5))) == 95
    assert "Skipped 5 rows that cannot be used. The first is data, row 1: the prompt" in capsys.readouterr().err
    with pytest.raises(rlhf.UserError, match="6 of 100 rows cannot be used"):
        read(rows(6))
    with pytest.raises(rlhf.UserError, match="row 1"):  # Scores have to line up with the file.
        list(rlhf.score(rlhf.ScoreConfig(), data=rows(1), reward="finished"))


ENGLISH = "Name the colour of the sky on a clear day,It is blue unless the sun is setting\n"


@pytest.mark.parametrize("english_rows", [0, 100])
@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1251", "Какого цвета небо?,Небо голубое."),
        ("cp1251", "Which city is the capital of Russia?,The capital is Москва and it is large."),
        ("cp1253", "Τι χρώμα έχει ο ουρανός;,Είναι γαλάζιος."),
        ("cp1250", "Jaki kolor ma łąka?,Łąka jest zielona."),
        ("gbk", "天空是什么颜色的？,天空是蓝色的。"),
        ("cp949", "하늘은 무슨 색입니까?,파란색입니다."),
        ("cp932", "空は何色ですか？,青です。"),
    ],
)
def test_other_code_pages_are_refused(encoding, line, english_rows):
    Path("rows.csv").write_bytes(f"prompt,completion\n{ENGLISH * english_rows}{line}\n".encode(encoding))
    with pytest.raises(rlhf.UserError, match=r"looks like \w+, is not Unicode. Save it as UTF-8"):
        read("rows.csv")


@pytest.mark.parametrize(
    "text", ["It costs £5.", "It’s “fine” – really…", "Un café crème", "Schöne Grüße", "¿Qué año?"]
)
def test_western_text_from_excel_is_read(text):
    Path("rows.csv").write_bytes(f"prompt,completion\nSay it,{text}\n".encode("cp1252"))
    assert read("rows.csv")[0]["completion"] == text


def test_one_stray_byte_does_not_garble_a_utf8_file():
    Path("rows.csv").write_bytes("prompt\ncafé\n".encode() + b"it\x92s\n")
    with pytest.raises(rlhf.UserError, match=r"not text in one encoding.*0x92"):
        read("rows.csv")


@given(st.text("é天😀a", min_size=20, max_size=40), st.sampled_from(["utf-8", "utf-16", "utf-16-le", "utf-32"]))
def test_the_sample_may_end_inside_a_character(tmp_path_factory, text, encoding):
    path = tmp_path_factory.mktemp("text") / "rows.csv"
    path.write_bytes(f"prompt\n{text}\n".encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK", 24)
        assert read(path) == [{"prompt": chat(text)}]


def test_excels_carriage_returns_are_line_ends():
    book = openpyxl.Workbook()
    for row in (["prompt"], ["One_x000D_\nTwo"]):
        book.active.append(row)
    book.save("rows.xlsx")
    assert read("rows.xlsx") == [{"prompt": chat("One\nTwo")}]


def test_rows_are_printed_in_their_own_script_and_control_characters_stay_text(capsys):
    main(["data", write_lines("rows.jsonl", [{"prompt": "Небо 天空 \x1b[2J\x9b"}] * 3), "--limit", "2"])
    lines = capsys.readouterr().out.splitlines()
    assert lines == ['{"prompt": [{"role": "user", "content": "Небо 天空 \\u001b[2J\\u009b"}]}'] * 2
