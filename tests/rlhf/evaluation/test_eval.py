"""`rlhf eval` and `rlhf chat`."""

import io
import json
from pathlib import Path

import pytest
import torch

import rlhf
from benchmarks.tiny import tiny_model, tiny_tokenizer
from classic.runtime.verdict import verdict
from rlhf.cli import main
from rlhf.evaluation import conversation
from rlhf.evaluation.assessment import compare_replies
from rlhf.model.chat.format import ChatFormat
from tests.helpers import read_lines, refusal, write_lines
from tests.rlhf.support import PROMPTS, save_model, talkative_model, varying

SUMS = [{"question": f"{n} + 1?", "answer": f"#### {n % 10}"} for n in range(40)]
EVAL = ["eval", "--model", "tiny", "--data", "sums.jsonl", "--reward", "gsm8k", "--max-new-tokens", "8"]


@pytest.fixture(autouse=True)
def _inputs(_work_in_a_scratch_folder):
    save_model("tiny")
    write_lines("sums.jsonl", SUMS)


def printed(args, capsys):
    main(args)
    return json.loads(capsys.readouterr().out)


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / 8 for text in completions]


def test_the_figures_are_those_of_the_replies(capsys, monkeypatch):
    monkeypatch.setattr("rlhf.evaluation.command.most_rows", lambda _: 7)
    found = printed([*EVAL, "--group-size", "4", "--replies", "replies.jsonl"], capsys)
    rows = read_lines("replies.jsonl")
    right = torch.tensor([row["accuracy"] for row in rows], dtype=torch.float64).view(40, 4)
    assert found["accuracy_low"] < found["accuracy"] == pytest.approx(right.mean().item()) == found["pass@1"]
    assert found["accuracy"] < found["pass@2"] < found["pass@4"] == pytest.approx(right.amax(1).mean().item())
    assert found["finished"] == pytest.approx(sum(row["finished"] for row in rows) / 160)
    assert found["length"] == pytest.approx(sum(row["tokens"] for row in rows) / 160)
    assert (found["rows"], found["kl"]) == (40, None)
    monkeypatch.setattr("rlhf.evaluation.command.most_rows", lambda _: 128)
    assert printed([*EVAL, "--group-size", "4"], capsys) == found
    assert printed([*EVAL, "--group-size", "4", "--seed", "1"], capsys) != found


@pytest.mark.parametrize("temperature", ["0", "1"])
def test_a_model_is_not_distinguishable_from_itself(temperature, capsys):
    found = printed([*EVAL, "--baseline", "tiny", "--temperature", temperature], capsys)
    assert found["verdict"]["outcome"] == "not distinguishable"
    assert found["baseline"].items() <= found.items()
    assert found["kl"] < 1e-8


def test_eval_repeats_a_runs_own_verdict_and_knows_where_it_started():
    held_out = [{"prompt": f"Say {number}"} for number in range(30)]
    shared = {"max_new_tokens": 8, "temperature": 1.0}
    config = rlhf.GRPOConfig(**shared, model="tiny", steps=10, lr=1e-2, lora_rank=0, eval_temperature=1.0)
    run = rlhf.grpo(config, data=PROMPTS, eval_data=held_out, reward=digits)

    def evaluated(**models):
        return rlhf.evaluate(
            rlhf.EvalConfig(**shared, **models), data={"train": PROMPTS, "test": held_out}, reward=digits
        )

    found = evaluated(model=run.path, baseline="tiny")
    assert found["verdict"] == run.summary["verdict"]
    assert run.verdict.startswith("Better: reward")
    assert evaluated(model="tiny", baseline=run.path)["verdict"]["outcome"] == "worse"
    assert evaluated(model=run.path)["kl"] == pytest.approx(run.summary["after"]["kl"], rel=1e-3)
    assert "best@1" in found


def test_the_kl_is_the_exact_one_even_when_the_replies_are_greedy():
    model, baseline = (tiny_model(seed=seed, initializer_range=0.08) for seed in (0, 1))
    prompt = torch.tensor([tiny_tokenizer(chat=False).encode("Hi")])
    ours, theirs = (each(prompt).logits[0, -1].log_softmax(-1) for each in (model, baseline))
    given = {"model": model, "baseline": baseline, "tokenizer": tiny_tokenizer(chat=False), "reward": varying}
    found = rlhf.evaluate(rlhf.EvalConfig(max_new_tokens=1), data=[{"prompt": "Hi"}] * 64, **given)
    assert found["kl"] == pytest.approx((ours.exp() @ (ours - theirs)).item(), rel=0.4)


def test_a_run_that_is_named_after_its_model_is_not_its_own_start(capsys):
    main(["sft", "--model", "tiny", "--data", "sums.jsonl", "--steps", "1", "--lr", "0.01", "--out", "runs/tiny"])
    assert printed([*EVAL, "--model", "runs/tiny"], capsys)["kl"] > 1e-3


def test_rows_that_the_judge_can_no_longer_score_count_against_a_model():
    before = [{"reward": 0, "judge": 0}] * 20
    after = [{"reward": 1, "judge": 1}, {"reward": 1, "judge": None}] * 10
    assert verdict(compare_replies(before, after, range(20)))["text"].startswith("Worse: scored rate 100.0% → 50.0%")


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ([*EVAL, "--baseline", "./absent"], "no model folder at ./absent"),
        ([*EVAL, "--group-size", "2", "--temperature", "0"], "would be the same"),
        ([*EVAL, "--replies", "sums.jsonl"], "exists already"),
        (["chat", "tiny", "--compare"], "needs a run folder"),
        (["chat"], "Give --model"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(args, told, capsys):
    Path("tiny/model.safetensors").unlink()
    assert told in refusal(main, args, capsys)


def test_chat_keeps_the_conversation_until_it_is_reset(monkeypatch, capsys):
    prompts, answer = [], conversation.Speaker._answer

    def watched(speaker, text, request, redraw):
        prompts.append(tiny_tokenizer().decode(request.prompt))
        answer(speaker, text, request, redraw)

    monkeypatch.setattr(conversation.Speaker, "_answer", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"one\n\n{'x' * 600}\ntwo\n/reset\nthree\n"))
    main(["chat", "tiny", "--temperature", "0", "--max-new-tokens", "5", "--system", "hush", "--dtype", "float32"])
    start, model = "<s>s:hush</s>u:", talkative_model()
    first = tiny_tokenizer()(f"{start}one</s>a:", add_special_tokens=False, return_tensors="pt")["input_ids"]
    reply = model.generate(first, max_new_tokens=5)[0, first.shape[1] :].tolist()
    reply = ChatFormat(tiny_tokenizer()).decode(
        [token for token in reply if token not in model.generation_config.eos_token_id]
    )
    assert prompts == [f"{start}one</s>a:", f"{start}one</s>a:{reply}</s>u:two</s>a:", f"{start}three</s>a:"]
    output = capsys.readouterr()
    assert output.out.startswith(reply)
    assert "/reset starts again" in output.err


def test_chat_shows_both_models_and_their_text_stays_text(monkeypatch, capsys):
    main(["sft", "--model", "tiny", "--data", "sums.jsonl", "--steps", "1", "--out", "run"])
    monkeypatch.setattr(ChatFormat, "decode", lambda *_: "[red]a\x1b[2J")
    rlhf.chat(rlhf.ChatConfig(model="run", compare=True, max_new_tokens=3), ["Hello"])
    shown = capsys.readouterr().out
    assert shown.index("before") < shown.index("after")
    assert shown.count("[red]a\\x1b[2J") == 2
