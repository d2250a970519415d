"""Runs that commit 66078e4 stored open, report and resume. make_version_1.py made them."""

import json
import shutil
from pathlib import Path

import pytest

import classic.cli
import rlhf
import rlhf.cli
from tests.helpers import read_lines

ONLINE = "--reward rewards.py:length --prompts-per-step 2 --group-size 2 --max-new-tokens 4"
FLAGS = {"sft": "--raw-text", "dpo": "", "reward": "", "grpo": ONLINE, "ppo": ONLINE}


@pytest.fixture(autouse=True)
def _runs(_work_in_a_scratch_folder):
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"))


def held_out(run, moment):
    return [row["prompt"] for row in read_lines(f"{run}/evaluation/{moment}.jsonl")]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


@pytest.mark.parametrize("run", FLAGS)
def test_it_resumes_with_its_own_held_out_rows(run):
    rows, logged, before = held_out(run, "before"), read_lines(f"{run}/metrics.jsonl"), summary(run)["before"]
    for steps in (3, 4):  # The second time, it is stored in the present format.
        words = f"{run} --model ./tiny --data pairs.jsonl --out {run} --steps {steps} --lora-rank 2 --lr 0.01 --resume"
        rlhf.cli.main([*words.split(), *FLAGS[run].split()])
        assert held_out(run, "before") == held_out(run, "after") == rows
    assert read_lines(f"{run}/metrics.jsonl")[:2] == logged
    assert summary(run)["steps"] == 4
    assert {name: summary(run)["before"][name] for name in before} == pytest.approx(before, abs=1e-4)
    assert "for 4 steps" in Path(run, "model/README.md").read_text("utf-8")
    # That split left some prompts on both sides, in another case. The verdict is on the rest.
    assert 0 < summary(run)["verdict"]["comparisons"][0]["count"] < len(rows)


def test_a_classic_run_plays_and_resumes():
    played = classic.evaluate(classic.EvalConfig(run="a2c"))
    assert played["return"] == pytest.approx(summary("a2c")["after"]["return"], rel=0.05)
    classic.cli.main(
        ["train", "a2c", "--env", "CartPole-v1", "--steps", "900", "--hidden", "8", "--out", "a2c", "--resume"]
    )
    assert summary("a2c")["steps"] >= 900


def test_they_have_a_report():
    page = rlhf.report(rlhf.ReportConfig(runs=(".",), out="all.html")).read_text("utf-8")
    assert all(summary(run)["verdict"]["text"] in page for run in (*FLAGS, "a2c"))


def test_eval_works_out_what_they_were_trained_on_and_how(capsys):
    config = rlhf.EvalConfig(model="sft/model", data="pairs.jsonl", reward=("reward",), max_new_tokens=2)
    assert 0 < rlhf.evaluate(config)["rows"] < len(held_out("sft", "before"))
    assert "Using --raw-text True" in capsys.readouterr().err
    Path("pairs.jsonl").rename("moved.jsonl")
    rlhf.evaluate(config, data="moved.jsonl")
    assert "has no record of its training prompts" in capsys.readouterr().err
