"""A run knows its inputs by their content, and touches nothing that it did not write."""

import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from benchmarks.tiny import tiny_model
from classic.cli import main as classic
from rlhf.cli import main
from tests.helpers import read_lines, refusal, write_lines
from tests.rlhf.support import pairs, save_model, tiny_classifier
from tests.survival.jobs import RLHF, summary, weights
from tests.survival.processes import command

GRPO = [*RLHF["grpo"], "--eval-share", 0.5, "--resume", "--out"]
SFT = [*RLHF["sft"], "--resume", "--out"]


def test_moved_inputs_resume():
    command([*GRPO, "whole", "--reward", "scorer", "--steps", 2])
    command([*GRPO, "run", "--reward", "scorer", "--steps", 1])
    Path("elsewhere").mkdir()
    moves = {name: shutil.move(name, "elsewhere") for name in ("tiny", "pairs.jsonl", "rewards.py", "scorer")}
    moves["rewards.py:varying"] = "elsewhere/rewards.py:varying"
    command([moves.get(word, word) for word in [*GRPO, "run", "--reward", "scorer", "--steps", 2]])
    assert_close(weights("run"), weights("whole"), atol=0, rtol=0)
    assert summary("run")["verdict"] == summary("whole")["verdict"]
    assert "changed" not in str(summary("run")["warnings"])


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda: save_model("tiny", tiny_model(seed=1)), "its base_model was"),
        (lambda: Path("tiny/chat_template.jinja").write_text("{{ messages[0].content }}"), "its prompt_format was"),
        (lambda: write_lines("pairs.jsonl", [row | {"gold": 2} for row in pairs(24)]), "its data was"),
    ],
)
def test_a_changed_model_or_column_is_refused(change, told, capsys):
    write_lines("pairs.jsonl", [row | {"gold": 1} for row in pairs(24)])
    command([*GRPO, "run", "--steps", 1])
    change()
    assert told in refusal(main, [*GRPO[1:], "run", "--steps", 2], capsys)


def add_ten():
    Path("rewards.py").write_text(Path("rewards.py").read_text().replace("return [zlib", "return [10 + zlib"))


@pytest.mark.parametrize("mend", [add_ten, lambda: save_model("scorer", tiny_classifier(seed=1))])
def test_a_mended_reward_goes_on_and_scores_both_models(mend):
    words = ["--reward", "scorer", "--lr", 0.1]
    command([*GRPO, "run", *words, "--steps", 1])
    first = summary("run")["before"]["reward"]
    mend()
    for run in ("run", "fresh"):
        command([*GRPO, run, *words, "--steps", 2])
    before = summary("run")["verdict"]["comparisons"][0]["before"]
    assert summary("run")["before"]["reward"] == pytest.approx(summary("fresh")["before"]["reward"], abs=0.01)
    assert abs(before - first) > 0.01
    assert "The reward changed after step 1" in str(summary("run")["warnings"])


def test_another_mix_of_rewards_is_refused(capsys):
    command([*GRPO, "run", "--steps", 1])
    assert "is now 1 × a function + 1 × finished" in refusal(main, [*GRPO[1:], "run", "--reward", "finished"], capsys)


def test_the_users_files_in_an_export_outlive_a_resume(capsys):
    command([*SFT, "run", "--steps", 1])
    weights = Path("run/model/model.safetensors").read_bytes()
    Path("run/model/.git").mkdir()
    theirs = {Path("run/model", name): name for name in ("model.gguf", ".git/HEAD", "README.md", "merged.safetensors")}
    for file, text in theirs.items():
        file.write_text(text)
    for steps in (2, 3):
        command([*SFT, "run", "--steps", steps, "--epochs", 1])
    assert {file: file.read_text() for file in theirs} == theirs
    assert "for 3 steps" in Path("run/model/README.md.new").read_text("utf-8")
    assert [file.name for file in Path("run/model").glob("*.new")] == ["README.md.new"]
    assert Path("run/model/model.safetensors").read_bytes() != weights


def test_weights_that_the_user_saved_over_the_export_stay_whole():
    command([*SFT, "run", "--steps", 1])
    save_model("run/model", tiny_model(vocab_size=120))
    theirs = {file: file.read_bytes() for file in Path("run/model").iterdir()}
    command([*SFT, "run", "--steps", 2])
    assert {file: file.read_bytes() for file in theirs} == theirs
    assert Path("run/model/model.safetensors.new").exists()


def test_an_extension_that_fails_leaves_the_finished_run_whole(capsys):
    command([*GRPO, "run", "--steps", 1])
    kept = {file: file.read_bytes() for file in [Path("run/summary.json"), *Path("run").glob("[me]*/*")]}
    Path("rewards.py").write_text(
        "def varying(prompts, trainer_state): return [1 / (2 - trainer_state.global_step)] * len(prompts)"
    )
    refusal(main, [*GRPO[1:], "run", "--steps", 5], capsys)
    assert {file: file.read_bytes() for file in kept} == kept
    assert "That was at step 1. The run has gone on to step 2" in Path("run/report.html").read_text("utf-8")


def test_a_gif_replaces_only_one_of_ours(capsys):
    classic(["train", "a2c", "--env", "CartPole-v1", "--steps", "50", "--eval-episodes", "0", "--out", "run"])
    for _ in range(2):
        classic(["eval", "run", "--episodes", "1", "--gif", "pole.gif"])
    assert "is not one of these recordings" in refusal(classic, ["eval", "run", "--gif", "pairs.jsonl"], capsys)
    assert read_lines("pairs.jsonl") == pairs(24)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (main, [*RLHF["grpo"][1:], "--group-size", 100_000_000]),
        (main, [*RLHF["grpo"][1:], "--prompts-per-step", 100_000_000]),
        (classic, ["train", "ppo", "--env", "CartPole-v1", "--num-envs", 1_000_000_000]),
    ],
)
def test_sizes_past_all_real_use_are_refused(program, words, capsys):
    assert words[-2] in refusal(program, words, capsys)
