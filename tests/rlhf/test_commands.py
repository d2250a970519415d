"""The commands and the recipe, as users run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from benchmarks import gpu_check
from rlhf.cli import main
from tests.helpers import ROOT, read_lines, refusal, without_times, write_lines
from tests.rlhf.support import save_model

SUMS = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(30)]
GRPO = [
    *("grpo", "--model", "tiny", "--data", "sums.jsonl", "--reward", "gsm8k", "--reward", "finished=0.5"),
    *(
        "--steps",
        "3",
        "--prompts-per-step",
        "3",
        "--group-size",
        "4",
        "--max-new-tokens",
        "8",
        "--lr",
        "0.01",
    ),
]


@pytest.fixture(autouse=True)
def _inputs(_work_in_a_scratch_folder):
    save_model("tiny")
    write_lines("sums.jsonl", SUMS)


def metrics(run):
    return without_times(read_lines(f"{run}/metrics.jsonl"))


def weights(run):
    return load_file(f"{run}/model/model.safetensors")


def test_the_run_folder():
    main([*GRPO, "--out", "run", "--eval-every", "2"])
    lines, samples = read_lines("run/metrics.jsonl"), read_lines("run/samples.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert {"seconds", "loss", "grad_norm", "reward", "kl", "sampler_gap", "reward/gsm8k"} <= lines[0].keys()
    assert ["eval_accuracy" in line for line in lines] == [False, True, False]
    assert lines[0]["completion_tokens"] == sum(row["tokens"] for row in samples if row["step"] == 1)
    assert all(row["reward"] == row["reward/gsm8k"] + 0.5 * row["finished"] for row in samples)

    summary, config = (json.loads(Path(f"run/{name}.json").read_text()) for name in ("summary", "config"))
    assert summary["world_size"] == 1
    assert {"accuracy", "strict_accuracy", "finished", "reward"} <= summary["before"].keys() & summary["after"].keys()
    assert (config["format_version"], config["setup"]["kl_coef"]) == (2, 0.04)
    assert "torch" in config["versions"]
    held_out = {row["prompt"] for row in read_lines("run/evaluation/after.jsonl")}
    assert len(held_out) == 3
    assert held_out.isdisjoint(row["prompt"] for row in samples)


def test_a_runs_config_repeats_it_and_its_folder_is_a_model():
    main([*GRPO, "--out", "first"])
    main(["grpo", "--config", "first/config.json", "--out", "again"])
    main(["grpo", "--config", "first/config.json", "--out", "other", "--seed", "1"])
    assert metrics("first") == metrics("again") != metrics("other")
    main([*GRPO, "--model", "first", "--lr", "0", "--out", "next"])
    assert_close(weights("next"), weights("first"))


def test_an_earlier_run_is_never_overwritten(capsys):
    main([*GRPO, "--out", "run"])
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"}
    assert "--resume" in refusal(main, [*GRPO, "--out", "run"], capsys)
    assert "--seed was 0 and is now 5" in refusal(main, [*GRPO, "--out", "run", "--resume", "--seed", "5"], capsys)
    write_lines("sums.jsonl", SUMS[1:])
    assert "its data was" in refusal(main, [*GRPO, "--out", "run", "--resume"], capsys)
    assert {path: path.read_bytes() for path in before} == before


def test_six_steps_equal_three_a_resume_and_three():
    main([*GRPO, "--out", "whole", "--steps", "6"])
    main([*GRPO, "--out", "parts", "--resume"])
    main([*GRPO, "--out", "parts", "--resume", "--steps", "6"])
    assert metrics("parts") == metrics("whole")
    assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--data", "absent.jsonl"], "--data absent.jsonl: there is no such file"),
        (["--data", "empty.jsonl"], "empty.jsonl has no usable rows"),
        (["--data", "unnamed.jsonl"], "unnamed.jsonl, line 1: expected a prompt column"),
        (["--data", "long.jsonl"], "long.jsonl, line 31: the prompt has 606 tokens"),
        (["--data", "openai/gsm8k"], "give --data a local file"),
        (["--model", "nobody/nothing"], "Cannot load the model 'nobody/nothing'"),
        (["--model", "./absent"], "no model folder at ./absent"),
        (["--group-size", "1"], "--group-size is 1"),
        (["--temperature", "0"], "--temperature is 0"),
        (["--lr", "nan"], "--lr is nan"),
        (["--stepz", "1"], "--stepz"),
        (["--config", "unnamed.jsonl"], "lacks: frage"),
        (["--reward", "broken.py:reward"], "reward failed on sums.jsonl, line"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run_behind(flags, told, capsys):
    Path("empty.jsonl").write_text("\n")
    Path("broken.py").write_text("def reward(completions): raise KeyError")
    write_lines("unnamed.jsonl", [{"frage": "?"}])
    write_lines("long.jsonl", [*SUMS, {"question": "x" * 600, "answer": "1"}])
    assert told in refusal(main, [*GRPO, "--out", "run", *flags], capsys)
    assert not list(Path("run").glob("[a-z]*"))


def test_score_prints_a_line_a_row(capsys):
    write_lines("rows.jsonl", [{"prompt": "?", "completion": text, "answer": "4"} for text in ("4", "5", "")])
    write_lines("pairs.jsonl", [{"prompt": "?", "chosen": "4", "rejected": text, "answer": "4"} for text in "54"])
    for file in ("rows.jsonl", "pairs.jsonl"):
        main(["score", "--reward", "gsm8k", "--data", file])
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        *({"reward": reward} for reward in (1, 0, 0)),
        *({"chosen": 1, "rejected": rejected} for rejected in (0, 1)),
    ]


def test_help_does_not_wait_for_torch():
    code = "import sys, atexit, rlhf.cli; atexit.register(lambda: print('torch' in sys.modules)); rlhf.cli.main()"
    output = subprocess.check_output([sys.executable, "-c", code, "grpo", "--help"], text=True)
    assert "--group-size" in output
    assert output.endswith("False\n")


def test_the_recipe_announces_its_preset_first():
    command = [
        sys.executable,
        ROOT / "recipes/grpo_gsm8k.py",
        "--model",
        "tiny",
        "--steps",
        "1",
        "--out",
        "run",
    ]
    result = subprocess.run(
        [*command, "--eval-limit", "4"],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.stderr.startswith("CPU preset: tiny on the bundled easy word problems (not GSM8K)")
    assert "step 1/1" in result.stderr
    assert len(metrics("run")) == 1


def test_the_gpu_check_passes_small(capsys):
    assert gpu_check.run(gpu_check.Options(small=True)) == 0
    assert len(capsys.readouterr().out.splitlines()) == 10


def test_the_gpu_check_fails_when_the_mask_is_wrong(monkeypatch):
    monkeypatch.setattr("rlhf.rollout.engine.decode.additive_mask", lambda visible: visible.float())
    assert not gpu_check.check_parity("llama", gpu_check.torch.device("cpu"), gpu_check.torch.float32)["passed"]


def test_the_bundled_problems_are_right_and_the_splits_share_no_sum():
    def sums(split):
        rows = read_lines(ROOT / f"data/word_problems/{split}.jsonl")
        worked = {row["answer"] for row in rows}
        assert all(eval(each.partition("=")[0]) == int(each.rpartition("#")[2]) for each in worked)
        return {tuple(sorted(each.split()[:5])) for each in worked}

    assert sums("train").isdisjoint(sums("test"))
