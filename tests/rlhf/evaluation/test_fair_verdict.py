"""Ways in which a verdict could be "better" for a model that is not, and what a verdict says to do."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from benchmarks.tiny import tiny_model
from classic.runtime.verdict import compare
from rlhf.algorithms.grpo import GRPO
from rlhf.config import TrainConfig
from rlhf.data.splits import load_tables
from rlhf.evaluation import advice
from rlhf.evaluation.assessment import compare_replies
from tests.helpers import read_lines, write_lines
from tests.rlhf.support import EXACT, SMALL, objects, pairs, run_grpo, save_model, tiny_classifier, trainer_of, varying

ONLINE = {"steps": 1, "max_new_tokens": 4, "prompts_per_step": 2} | EXACT


@pytest.fixture(autouse=True)
def _inputs(_work_in_a_scratch_folder):
    save_model("tiny")
    write_lines("pairs.jsonl", pairs(100))


def sft(out, model="tiny", data="pairs.jsonl", **settings):
    return rlhf.sft(rlhf.SFTConfig(**{"model": model, "out": out, "steps": 1} | EXACT | settings), data=data)


def evaluate(model, data="pairs.jsonl", reward=varying, **settings):
    return rlhf.evaluate(
        rlhf.EvalConfig(**{"max_new_tokens": 4} | EXACT | settings, model=model), data=data, reward=reward
    )


def prompts_evaluated(run):
    rows = read_lines(run.path / "evaluation/before.jsonl")
    return {row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][0]["content"] for row in rows}


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def split(rows, kind="prompts", **settings):
    return load_tables(TrainConfig(**settings), kind, rows)


@given(st.lists(st.sampled_from([str.upper, str.title, " {} ".format, lambda text: text.replace(" ", "\n ")])))
def test_case_and_spacing_make_no_new_prompt(spellings):
    rows = [{"prompt": spell(f"is {n} a number?")} for n in range(50) for spell in (str, *spellings)]
    train, held_out = ({int("".join(filter(str.isdigit, row.given_prompt))) for row in table} for table in split(rows))
    assert (len(train), len(held_out)) == (45, 5)


@pytest.mark.parametrize(
    "opening", [(), ("Hi", "Hello"), ("1+1?", "2", "2+2?", "4")], ids=["none", "greeting", "shots"]
)
def test_a_conversations_turns_stay_together(opening):
    turns = [(f"Topic {n}", "Yes", "Why?", "So", "And?", "No") for n in range(50)]
    rows = [{"messages": chat(*opening, *each[:end])} for each in turns for end in (2, 4, 6)]
    train, held_out = ({row.prompt[len(opening)]["content"] for row in table} for table in split(rows, "completions"))
    assert (len(train), len(held_out)) == (45, 5)


def test_one_question_about_many_system_prompts_is_many_prompts():
    assert list(map(len, split([{"system": f"Text {n}", "prompt": "Sum it up."} for n in range(50)]))) == [45, 5]


def test_a_question_is_one_prompt_under_any_persona_or_after_any_opening():
    personas = [{"system": f"You are {who}", "prompt": f"Q{n}"} for n in range(50) for who in range(25)]
    greeted = [{"prompt": chat(hello, "Yes?", f"Q{n}")} for n in range(50) for hello in ("Hi", "Hey")]
    for rows in (personas, greeted):
        assert [len({row.prompt[-1]["content"] for row in table}) for table in split(rows)] == [45, 5]
    train, _ = load_tables(TrainConfig(), "prompts", greeted, [{"prompt": f"Q{n}"} for n in range(10)])
    assert len(train) == 80


def test_the_share_that_is_held_out_can_be_set(capsys):
    assert list(map(len, split(pairs(100), eval_share=0.3))) == [70, 30]
    assert list(map(len, split(pairs(100), eval_share=0.3, eval_limit=20))) == [70, 20]
    assert "20 of them are evaluated on" in capsys.readouterr().err


def test_eval_leaves_out_what_any_stage_was_trained_on_wherever_the_model_and_the_file_are():
    held_out = prompts_evaluated(sft("first"))
    sft("second", "first", data=[{"prompt": f"Other {n}", "completion": "!"} for n in range(20)])
    shutil.copytree("second/model", "copy")
    shutil.move("first", "moved")
    shouted = [{"prompt": row["prompt"].upper()} for row in pairs(100)]
    for model in ("moved", "moved/model", "copy"):
        found = evaluate(model, shouted, replies=(file := f"{len(model)}.jsonl"))
        assert (found["rows"], found["left_out_as_trained"]) == (10, 90)
        assert {row["prompt"] for row in read_lines(file)} == set(map(str.upper, held_out))
    assert evaluate("tiny", baseline="copy")["rows"] == 10


def test_prompts_that_were_trained_on_give_figures_but_no_verdict():
    settings = {"lr": 1e-2, "lora_rank": 0, "steps": 6}
    run = rlhf.sft(rlhf.SFTConfig(model="tiny", data="pairs.jsonl", eval_data="pairs.jsonl", out="run", **settings))
    assert run.summary["after"]["loss"] < run.summary["before"]["loss"]
    assert run.summary["verdict"]["outcome"] == "unknown"
    assert evaluate("run", baseline="tiny")["verdict"]["outcome"] == "unknown"
    found = evaluate(str(sft("split").path), baseline="tiny", keep_trained=True)
    assert (found["rows"], found["verdict"]["outcome"]) == (100, "unknown")


def test_the_record_is_small_and_holds_no_text():
    record = json.loads((sft("run").model / "training_record.json").read_text())
    assert len(prompts := base64.b64decode(record["prompts"])) == 4 * 90
    assert b"tem" not in prompts


def test_a_later_stage_holds_out_only_what_earlier_ones_did():
    first = sft("sft", eval_limit=6)
    config = rlhf.PPOConfig(model="sft", data="pairs.jsonl", prompt_suffix="Be brief.", **ONLINE)
    assert prompts_evaluated(rlhf.ppo(config, reward=varying)) == {
        f"{each} Be brief." for each in prompts_evaluated(first)
    }

    ranked = [{"prompt": f"Rank {n}", "responses": list("abcd"), "ranks": [1, 2, 3, 4]} for n in range(80)]
    scorer = rlhf.reward(rlhf.RewardConfig(model="tiny", steps=1, eval_limit=7, probe_rows=0), data=ranked)
    policy = rlhf.ppo(rlhf.PPOConfig(model="tiny", reward=[scorer.path], **ONLINE), data=ranked)
    assert prompts_evaluated(policy) == prompts_evaluated(scorer)
    assert len(prompts_evaluated(policy)) == 7
    assert evaluate(str(policy.model), ranked)["rows"] == 7


def test_a_model_is_judged_in_the_format_that_it_was_trained_in():
    shutil.copytree(sft("run", raw_text=True, prompt_suffix="=").model, "copy")

    def replies(name, **settings):
        evaluate("copy", replies=name, baseline="tiny", **settings)
        return read_lines(name)

    assert replies("a") == replies("b", raw_text=True, prompt_suffix="=", inherit_format=False)
    assert read_lines("a") != replies("c", prompt_suffix="=", inherit_format=False)
    assert json.loads((sft("next", "copy").model / "training_record.json").read_text())["raw_text"]


def test_a_baseline_gets_its_own_suffix():
    sft("plain"), sft("suffixed", prompt_suffix="Digits.")
    evaluate("plain", baseline="suffixed", replies="replies.jsonl")
    found = {(row["by"], row["prompt"].endswith("Digits.")) for row in read_lines("replies.jsonl")}
    assert found == {("model", False), ("baseline", True)}


def always_says(name, text):
    rows = [{"prompt": f"Q{n}", "completion": text} for n in range(30)]
    folder = save_model(f"{name}-base", tiny_model())
    return str(sft(name, folder, rows, lora_rank=0, lr=1e-2, steps=40, epochs=20, eval_limit=0).path)


def test_finishing_inside_the_limit_wins_nothing():
    questions = [{"prompt": f"Q{n}", "answer": "7"} for n in range(30, 50)]
    slow, quick, wrong = (
        always_says("slow", "Well, so 7"),
        always_says("quick", "7"),
        always_says("wrong", "Well, so 8"),
    )

    def against(baseline):
        return evaluate(quick, questions, "gsm8k", baseline=baseline, max_new_tokens=8)

    found = against(slow)
    assert (found["baseline"]["accuracy"], found["accuracy"]) == (0, 1)
    assert found["verdict"]["text"].startswith("Not distinguishable: accuracy 100.0% → 100.0%")
    assert against(wrong)["verdict"]["outcome"] == "better"
    for reward, outcome in ((("gsm8k", 2), "not distinguishable"), ("finished", "better")):
        assert evaluate(quick, questions, reward, baseline=slow, max_new_tokens=8)["verdict"]["outcome"] == outcome

    for rank in (0, 4):  # The same in a run, whose starting model has to be brought back for it.
        config = rlhf.GRPOConfig(model=slow, reward=["gsm8k"], lora_rank=rank, **ONLINE | {"max_new_tokens": 8})
        trainer = trainer_of(GRPO, config, {"data": questions[:2], "eval_data": questions[2:]})
        before = trainer.evaluate()
        for weight in trainer.optimizer.weights.values():
            weight.data += 1
        weights = [weight.clone() for weight in trainer.optimizer.weights.values()]
        won = {"accuracy": 1.0, "reward": 1.0, "finished": True, "completion_ids": [11, 2]}
        after = type(before)(before.metrics, [row | won for row in before.rows])
        assert trainer.verdict(before.rows, after.rows)["outcome"] == "better"
        assert trainer.verdict(trainer.reassess(before, after).rows, after.rows)["outcome"] == "not distinguishable"
        assert all(map(lambda old, new: old.equal(new), weights, trainer.optimizer.weights.values()))


def test_the_rows_that_pick_a_checkpoint_do_not_judge_it():
    config = rlhf.GRPOConfig(**SMALL | {"eval_limit": 40, "eval_every": 1, "export_best": True})
    trainer = trainer_of(GRPO, config, objects() | {"eval_data": pairs(40)})
    before = trainer.evaluate()

    def gaining_on(chosen):
        rows = [
            row | {"reward": row["reward"] + gains} for row, gains in zip(before.rows, chosen.tolist(), strict=True)
        ]
        return trainer.merit(type(before)({}, rows)) > trainer.merit(before), trainer.verdict(before.rows, rows)[
            "outcome"
        ]

    assert gaining_on(trainer.picks) == (True, "not distinguishable")
    assert gaining_on(~trainer.picks) == (False, "better")
    assert evaluate(str(sft("run", eval_every=1, export_best=True).path))["rows"] == 5


def test_a_reply_too_long_for_the_reward_model_does_worst():
    scorer = save_model("scorer", tiny_classifier(max_position_embeddings=24))
    run = run_grpo(objects(reward=[scorer, "brevity"]), max_new_tokens=12, prompts_per_step=4, steps=1)
    rows = read_lines(run.path / "samples.jsonl")
    unread, read = ([row["reward"] for row in rows if (row["reward/scorer"] is None) == each] for each in (True, False))
    assert max(unread) < min(read)
    assert read_lines(run.path / "metrics.jsonl")[0]["too_long_to_score"] == len(unread) / 16


def test_losing_the_hard_rows_scores_is_no_gain():
    before = [{"reward": 0}] * 18 + [{"reward": 5}] * 2
    after = [{"reward": 0.1}] * 18 + [{"reward": None, "too_long_to_score": True}] * 2
    assert compare_replies(before, after, range(20))[0].outcome == "not distinguishable"


def test_a_reward_that_sometimes_gives_no_score_favours_neither_model():
    before, after = ([{"reward": None if n % 10 == gap else n % 7} for n in range(200)] for gap in (0, 1))
    assert compare_replies(before, after, range(200))[0].change == 0


@pytest.mark.parametrize(("stops", "penalty"), [(range(2, 12), 0), (range(2, 50), 1)])
def test_ppo_penalises_cut_off_replies_only_if_they_are_meant_to_end(stops, penalty):
    model = tiny_model()
    model.generation_config.eos_token_id = list(stops)
    run = rlhf.ppo(rlhf.PPOConfig(**SMALL | {"prompts_per_step": 16, "max_new_tokens": 4}), **objects(model))
    first, second = read_lines(run.path / "metrics.jsonl")
    assert 0 < first["finished"] < 1
    assert first["unfinished_penalty"] == pytest.approx(penalty * (1 - first["finished"]))
    assert first["kl_penalty"] == 0 != second["kl_penalty"]


def test_grpos_kl_term_is_in_the_log():
    same = objects(reward=lambda prompts: [0] * len(prompts))
    lines = read_lines(run_grpo(same, weight_decay=1, lora_rank=0).path / "metrics.jsonl")
    assert lines[1]["kl_loss"] == pytest.approx(lines[1]["loss"])
    assert lines[1]["kl_loss"] > 0


def test_what_the_rows_can_show_is_said_before_training(capsys):
    def told(**settings):
        run_grpo(objects(data=pairs(100)), eval_limit=200, **settings)
        return capsys.readouterr().err.partition("step ")[0]

    assert "rest on 4 held-out prompts, and it takes 6 to show any change" in told(eval_share=0.04)
    assert "50 held-out prompts can show a change in reward of about 0.1" in told(eval_share=0.5)


def test_the_change_that_is_promised_is_found():
    assert "accuracy of about 10 points" in advice.sensitivity("accuracy", [], 200)
    random, found = np.random.default_rng(0), []
    for _ in range(100):
        before = random.random(200) < 0.45
        after = np.where(random.random(200) < 0.5, before, random.random(200) < 0.65)
        found += compare("accuracy", before, after, "prompts")
    assert 0.7 < np.mean([each.outcome == "better" for each in found]) < 0.95


@pytest.mark.parametrize(
    ("after", "step"),
    [
        ([1] * 4, "It takes 6 prompts to show any change: raise --eval-share"),
        ([0] * 40, "Train for longer, or try another --lr"),
        ([1] * 6 + [-1] * 3 + [0] * 31, "prompts to confirm"),
        ([-1] * 40, "try a lower --lr"),
    ],
)
def test_a_verdict_that_is_not_better_names_the_next_step(after, step):
    assert step in advice.next_step(compare("reward", [0] * len(after), after, "prompts"))
    assert "Train for longer" in sft("run", lr=0).verdict


def test_a_reward_model_that_failed_its_check_is_flagged():
    by_length = [{"prompt": f"Q{n}", "chosen": "long reply", "rejected": "no"} for n in range(100)]
    failed = rlhf.reward(rlhf.RewardConfig(model="tiny", steps=1, lr=0, probe_rows=0), data=by_length)
    shutil.copytree(failed.model, "failed")
    passed = rlhf.reward(rlhf.RewardConfig(model="tiny", data="pairs.jsonl", lr=1e-2, epochs=2))
    flagged, clean = (
        rlhf.grpo(rlhf.GRPOConfig(model="tiny", data="pairs.jsonl", reward=[each], **ONLINE))
        for each in ("failed", passed.path)
    )
    told = "The reward model failed ranked 50% of its held-out pairs rightly, where length alone ranks 100%"
    assert told in flagged.summary["warnings"][0]
    assert told in flagged.verdict
    assert "The reward model" not in clean.verdict


def test_what_became_of_the_data_is_in_the_summary_and_the_report():
    rows = [*pairs(30), {"prompt": "?", "chosen": "a", "rejected": "a"}]
    run = rlhf.dpo(rlhf.DPOConfig(model="tiny", steps=1), data=[row | {"api_key": "ordinary-looking"} for row in rows])
    assert "Dropped 1 identical pairs" in run.summary["data"][0]
    assert "Dropped 1 identical pairs" in (run.path / "report.html").read_text("utf-8")
    assert not any(b"ordinary-looking" in file.read_bytes() for file in Path(run.path).rglob("*.*"))
