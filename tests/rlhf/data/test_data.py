import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlhf
from rlhf.config import TrainConfig
from rlhf.data import files
from rlhf.data.order import shuffled_rows
from rlhf.data.splits import load_tables
from tests.helpers import read_lines, write_lines

SHAPES = Path(__file__).parent / "shapes"
EXPECTED, PLAIN = (read_lines(SHAPES / name) for name in ("expected.jsonl", "plain.jsonl"))
CSV = (SHAPES / "plain.csv").read_text()


def read(data, **options):
    return list(rlhf.read_data(rlhf.DataConfig(**options), data=data))


def read_text(name, content, encoding="utf-8", **options):
    Path(name).write_bytes(content.encode(encoding))
    return read(name, **options)


def chat(*texts, first="user"):
    roles = ["system", *["user", "assistant"] * 9] if first == "system" else ["user", "assistant"] * 9
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize("path", sorted(SHAPES.iterdir()), ids=lambda path: path.name)
def test_every_shape_gives_the_same_pairs_and_prompts(path):
    assert read(path) == EXPECTED
    prompts, _ = load_tables(TrainConfig(eval_limit=0), "prompts", path)
    assert [each.prompt for each in prompts if "colour" not in str(each.prompt)] == [row["prompt"] for row in EXPECTED]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline):
    assert read_text("pairs.csv", CSV.replace("\n", newline), encoding) == EXPECTED


def test_other_containers():
    Path("pairs.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    dataset = datasets.Dataset.from_list(PLAIN)
    dataset.to_parquet("pairs.parquet")
    dataset.save_to_disk("saved")
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet()
    for row in (["Week 12"], [], ["PROMPT", "Chosen", "Rejected"], *(list(row.values()) for row in PLAIN)):
        sheet.append(row)
    book.save("pairs.xlsx")
    Path("wrapped.json").write_text(json.dumps({"version": 1, "data": PLAIN}, indent=2))
    for source in ("pairs.csv.gz", "pairs.parquet", "saved", "pairs.xlsx", "wrapped.json", dataset, PLAIN):
        assert read(source) == EXPECTED


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.text('a1 ,;\t|"\né', max_size=8).filter(str.strip) | st.sampled_from(["null", "None", "NA", "007", "1e3"]),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_a_cell_is_the_text_that_was_written(cells, delimiter):
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "completion"), *(("?", cell) for cell in cells)])
    assert [row["completion"] for row in read("rows.csv")] == cells


def test_rows_that_straddle_the_readers_chunks(monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 64)
    assert (
        read_text("rows.json", json.dumps(PLAIN * 9, indent=1))
        == read(write_lines("rows.jsonl", PLAIN * 9))
        == EXPECTED * 9
    )


TURNS = chat("Be brief.", "Hi", "Hello", "Count", first="system")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TURNS, "chosen": "1 2", "rejected": "No"},
        {"prompt": json.dumps(TURNS), "chosen": "1 2", "rejected": "No"},
        {
            "system": "Be brief.",
            "history": [["Hi", "Hello"]],
            "instruction": "Count",
            "chosen": "1 2",
            "rejected": "No",
        },
        {
            "system": "Be brief.",
            "prompt": "Hi",
            "chosen": chat("Hi", "Hello", "Count", "1 2"),
            "rejected": chat("Hi", "Hello", "Count", "No"),
        },
        {
            "system": "Be brief.",
            **{
                name: f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Count\n\nAssistant: {text}"
                for name, text in (("chosen", "1 2"), ("rejected", "No"))
            },
        },
        {"prompt": TURNS, "responses": ["No", "1 2"], "scores": [0.1, 0.7]},
        {"prompt": TURNS, "responses": ["No", "1 2"], "ranks": [2, 1]},
        {"prompt": TURNS, "answers": [{"answer": "No", "rank": 2}, {"answer": "1 2", "rank": 1}]},
        {"prompt": TURNS, "response_0": "No", "response_1": "1 2", "better_response_id": 1},
    ],
)
def test_multi_turn_pairs_with_a_system_prompt(row):
    assert read([row]) == [{"prompt": TURNS, "chosen": "1 2", "rejected": "No"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Add\n\n1 2", "completion": "3"},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add", "context": "1 2", "response": "3"},
        {"messages": chat("Add\n\n1 2", "3")},
        {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"Question": "Add\n\n1 2", "Response": 3},
    ],
)
def test_completions(row):
    assert read([row]) == [{"prompt": chat("Add\n\n1 2"), "completion": "3"}]


def test_verls_gold_answer():
    assert read([{"prompt": chat("?"), "reward_model": {"ground_truth": "7"}}])[0]["answer"] == "7"


def test_a_ranking_gives_every_pair_and_what_is_dropped_is_counted(capsys):
    rows = read([{"prompt": "?", "responses": ["a", "b", "c", "a"], "scores": [1, 3, 1, 0]}])
    assert [(row["chosen"], row["rejected"]) for row in rows] == [("b", "a"), ("b", "c"), ("b", "a"), ("c", "a")]
    assert "Dropped 1 ties, 1 identical pairs" in capsys.readouterr().err


def test_other_column_names_are_mapped_and_never_ignored():
    row = {"Frage": "?", "chosen": "a", "rejected": "b"}
    with pytest.raises(rlhf.UserError, match=r"columns=\[.prompt=Frage"):
        read([row])
    assert read([row], columns=["prompt=frage"])[0]["prompt"] == chat("?")
    assert (
        read_text("rows.csv", "Titel\nF;G;S\n?;a;b\n", columns=["prompt=F", "chosen=G", "rejected=S"])[0]["chosen"]
        == "a"
    )


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b}\n{"prompt": "c"}\n', "line 3: this is not valid JSON"),
        ("a.json", '[{"prompt": "a"},\n', "ends before its JSON array"),
        ("a.jsonl", '{"prompt": "a"}\n"b"\n', "line 2: a row should be an object"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b"}', "line 1: expected chosen and rejected"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": null}', "line 1: 'rejected' should hold text"),
        ("a.jsonl", '{"question": "a", "query": "b"}', "either of 'question', 'query'"),
        ("a.jsonl", '{"prompt": [{"role": "robot", "content": "a"}]}', "role 'robot'. Expected system, user"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a Unicode character"),
        ("a.csv", "prompt,response_a,response_b,winner\nq,a,b,A\nq,a,b,1\n", "line 3: 'winner' is '1'. Expected A, B"),
        ("a.csv", "prompt,chosen,rejected\nq,a, b,c\n", "line 2: this row has more cells"),
        ("a.csv", 'prompt,chosen,rejected\nq,a,"b\nq,a,b\n', "line 2: unexpected end of data"),
        ("a.csv", "prompt,chosen,rejected\n,a,b\n", "line 2: the prompt in 'prompt' is empty"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,chosen,rejected\nq,a,a\n", "no usable rows: it holds 1 identical pairs"),
        ("a.parquet", "text", "Cannot read a.parquet"),
        ("a.xlsx", "text", "Cannot read a.xlsx"),
        ("a.doc", "text", "should end in"),
    ],
)
def test_bad_input_is_named(name, content, told):
    with pytest.raises(rlhf.UserError, match=told):
        read_text(name, content)


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{{"prompt": "{}"}}'), ("a.csv", "prompt\n{}")])
def test_a_row_past_the_limit_is_refused(name, form):
    with pytest.raises(rlhf.UserError, match="limit of 4,000,000"):
        read_text(name, form.format("x" * 6_000_000))


def test_memory_does_not_grow_with_the_text():
    write_lines("big.jsonl", ({"prompt": f"{n} {'x' * 10_000}"} for n in range(3000)))
    tracemalloc.start()
    train, _ = load_tables(TrainConfig(data="big.jsonl"), "prompts")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(train) == 2800
    assert peak < 10_000_000 < Path("big.jsonl").stat().st_size / 3


def test_rows_are_held_out_by_prompt():
    rows = [{"prompt": f"Q{n % 50}", "chosen": f"a{n}", "rejected": "b"} for n in range(200)]
    train, held_out = load_tables(TrainConfig(), "pairs", rows)
    assert (len(train), len(held_out)) == (180, 20)
    assert {each.given_prompt for each in train}.isdisjoint(each.given_prompt for each in held_out)
    assert [len(each) for each in load_tables(TrainConfig(eval_limit=0), "pairs", rows)] == [200, 0]


def test_a_folders_splits_and_a_prompt_that_is_in_both():
    Path("set").mkdir()
    for name, prompts in (("train-00000-of-00002", "ab"), ("train-00001-of-00002", "c"), ("Validation", "cd")):
        write_lines(f"set/{name}.jsonl", [{"prompt": each} for each in prompts])
    tables = load_tables(TrainConfig(data="set"), "prompts")
    assert ["".join(each.given_prompt for each in table) for table in tables] == ["ab", "cd"]


def test_a_hub_id_with_its_config_and_stage_splits(monkeypatch):
    asked = []
    splits = {"train_sft": [], "train_prefs": PLAIN[:2], "test_prefs": PLAIN[2:]}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *args, split: asked.append((*args, split)) or splits.get(split, splits)
    )
    assert [len(each) for each in load_tables(TrainConfig(data="org/set:clean"), "pairs")] == [2, 1]
    assert read("org/set:clean@test_prefs") == EXPECTED[2:]
    assert asked == [("org/set", "clean", None), ("org/set", "clean", "test_prefs")]


def test_each_epoch_takes_every_row_once_in_a_new_order():
    order = shuffled_rows(10, 0, 0, 7) + shuffled_rows(10, 0, 7, 13)
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]


def test_a_wrapped_array_may_be_larger_than_a_row():
    assert len(read_text("big.json", json.dumps({"data": [{"prompt": "x" * 100_000}] * 50, "version": 1}))) == 50
    with pytest.raises(rlhf.UserError, match="second list"):
        read_text("two.json", json.dumps({"train": PLAIN, "test": PLAIN}))


def test_one_column_of_a_tsv_may_hold_commas_and_talk_of_encodings():
    text = "Café, charset=windows-1252"
    assert read_text("one.tsv", f"prompt\n{text}\n") == [{"prompt": chat(text)}]


def test_a_missing_prompt_is_an_error_and_unread_columns_are_named(capsys):
    with pytest.raises(rlhf.UserError, match="no column is known to be the prompt"):
        read([{"task": "?", "chosen": "a", "rejected": "b"}])
    read([{"prompt": "?", "passage": "Once"}])
    assert "other columns: 'passage'" in capsys.readouterr().err
