"""The reward model, SFT and DPO."""

import json
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
import trl
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from benchmarks.tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer
from rlhf.algorithms.dpo import DPO
from rlhf.algorithms.reward import RewardModel
from rlhf.algorithms.sft import SFT
from rlhf.data.example import Example
from rlhf.data.table import ExampleTable
from rlhf.evaluation.preferences import agreement
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.views import demonstration
from rlhf.model.loading import Pretrained
from tests.helpers import read_lines, without_times, write_lines
from tests.rlhf.support import EXACT, pairs, save_model, stock_score, tiny_classifier, trainer_of, watch_gradients

STAGES = {"reward": rlhf.RewardConfig, "sft": rlhf.SFTConfig, "dpo": rlhf.DPOConfig}
TRAINERS = {"reward": RewardModel, "sft": SFT, "dpo": DPO}
WHOLE = {"lora_rank": 0, "eval_limit": 0, "batch_size": 6} | EXACT


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def run(stage, model=None, data=None, tokenizer=None, **settings):
    config = STAGES[stage](**{"lr": 1e-2, "batch_size": 8} | EXACT | settings)
    given = {"model": tiny_model() if model is None else model, "tokenizer": tokenizer or tiny_tokenizer()}
    return getattr(rlhf, stage)(config, data=data or pairs(100), **given)


def as_chats(rows):
    return [
        row
        | {
            "prompt": [user(row["prompt"])],
            "chosen": [assistant(row["chosen"])],
            "rejected": [assistant(row["rejected"])],
        }
        for row in rows
    ]


def trl_step(name, folder, rows, move_away=False, **settings):
    """TRL's model, with its loss and gradient on all the rows as one batch."""
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = getattr(trl, f"{name}Config")("trl", model_init_kwargs={"dtype": "float32"}, **options, **settings)
    trainer = getattr(trl, f"{name}Trainer")(folder, args=config, train_dataset=datasets.Dataset.from_list(rows))
    if move_away:
        trainer.model.load_state_dict(tiny_model(seed=1).state_dict())
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return trainer.model, loss.item()


def assert_same_step(ours, model, loss):
    ours.network.model.load_state_dict(model.state_dict())
    gradients = watch_gradients(ours)
    assert ours.train_step().metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_close(list(gradients[0].values()), [each.grad for each in model.parameters()], atol=2e-5, rtol=1e-3)


def test_the_reward_loss_equals_trls():
    rows = as_chats([row | {"margin": index / 4} for index, row in enumerate(pairs(6))])
    folder = save_model("model", tiny_model())
    ours = trainer_of(
        RewardModel, rlhf.RewardConfig(model=folder, centring_coef=0.1, probe_rows=0, **WHOLE), {"data": rows}
    )
    assert_same_step(ours, *trl_step("Reward", folder, rows, center_rewards_coefficient=0.1))


@pytest.mark.parametrize("chat", [False, True])
def test_the_dpo_loss_equals_trls(chat):
    rows = as_chats(pairs(6)) if chat else pairs(6)
    folder = save_model("model", tiny_model(), tiny_tokenizer(chat=chat))
    ours = trainer_of(DPO, rlhf.DPOConfig(model=folder, beta=0.3, **WHOLE), {"data": rows})
    assert_same_step(ours, *trl_step("DPO", folder, rows, move_away=True, beta=0.3))


@pytest.mark.parametrize("chat", [False, True])
def test_the_sft_loss_equals_trls(chat):
    tokenizer = tiny_tokenizer(chat=chat)
    if chat:  # the same template, with TRL's marks around what the assistant says
        said = "{{ m.content }}{{ eos_token }}"
        marked = "{% if m.role == 'assistant' %}{% generation %}_{% endgeneration %}{% else %}_{% endif %}"
        tokenizer.chat_template = CHAT_TEMPLATE.replace(said, marked.replace("_", said))
        rows = [
            {"messages": [user(row["prompt"]), assistant(row["rejected"]), user("More"), assistant(row["chosen"])]}
            for row in pairs(6)
        ]
    else:
        rows = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in pairs(6)]
    folder = save_model("model", tiny_model(), tokenizer)
    ours = trainer_of(SFT, rlhf.SFTConfig(model=folder, **WHOLE), {"data": rows})
    assert_same_step(ours, *trl_step("SFT", folder, rows, assistant_only_loss=chat))


def test_sft_scores_every_assistant_turn_and_nothing_else():
    tokenizer, system = tiny_tokenizer(), {"role": "system", "content": "Rules"}
    example = Example("", [system, user("Hi"), assistant("Yo"), user("So?")], ([assistant("Ok")],))
    turns = demonstration(ChatFormat(tokenizer), example)
    assert [tokenizer.decode(turn.tokens) for turn in turns] == ["Yo</s>", "Ok</s>"]
    assert tokenizer.decode(turns[1].prompt) == "<s>s:Rules</s>u:Hi</s>a:Yo</s>u:So?</s>a:"


def test_running_text_is_trained_on_whole():
    trainer = trainer_of(
        SFT, rlhf.SFTConfig(**WHOLE), {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "data": [{"text": "Once"}]}
    )
    (turn,) = demonstration(trainer.chat_format, trainer.data.train[0])
    assert (turn.prompt, tiny_tokenizer().decode(turn.tokens)) == ([1], "Once</s>")


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_held_out_figures_improve(stage, family):
    summary = run(stage, tiny_model(family), epochs=2).summary
    assert summary["after"]["loss"] < 0.8 * summary["before"]["loss"]
    assert stage == "sft" or (summary["before"]["accuracy"], summary["after"]["accuracy"]) == (0.5, 1)


@pytest.mark.parametrize("stage", STAGES)
def test_micro_batches_change_nothing(stage):
    def gradient(tokens):
        model = tiny_classifier() if stage == "reward" else tiny_model()
        given = {"model": model, "tokenizer": tiny_tokenizer(), "data": pairs(5)}
        trainer = trainer_of(TRAINERS[stage], STAGES[stage](micro_batch_tokens=tokens, **WHOLE), given)
        gradients = watch_gradients(trainer)
        trainer.train_step()
        return gradients

    assert_close(gradient(1), gradient(0), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_a_resume_at_an_epochs_edge_changes_nothing(stage):
    settings = {"data": pairs(20), "epochs": 2, "eval_limit": 0}  # three steps an epoch, the last one short
    whole = run(stage, out="whole", **settings)
    run(stage, out="parts", steps=3, **settings)
    parts = run(stage, out="parts", resume=True, **settings)
    logs = [without_times(read_lines(each.path / "metrics.jsonl")) for each in (whole, parts)]
    assert logs[0] == logs[1]
    assert [line["epoch"] for line in logs[0]] == [0.4, 0.8, 1, 1.4, 1.8, 2]
    assert_close(*(load_file(each.model / "model.safetensors") for each in (whole, parts)), atol=0, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(
    ("family", "chat"),
    [("llama", True), ("gemma2", True), ("qwen3", False), ("gpt2", False), ("bloom", True), ("bert", False)],
)
def test_a_reward_model_learns_and_stock_transformers_gives_its_scores(family, chat, lora_rank):
    folder = save_model("base", tiny_model(family, initializer_range=0.1), tiny_tokenizer(chat=chat))
    trained = rlhf.reward(
        rlhf.RewardConfig(model=folder, lr=5e-3, epochs=3, lora_rank=lora_rank, **EXACT), data=pairs(100)
    )
    assert trained.summary["before"]["accuracy"] == 0.5
    assert trained.summary["after"]["accuracy"] >= 0.9
    row = read_lines(trained.path / "evaluation/after.jsonl")[0]
    (scored,) = rlhf.score(rlhf.ScoreConfig(reward=[str(trained.path)], **EXACT), data=[row])
    for side in ("chosen", "rejected"):
        stock = stock_score(trained.model, row["prompt"][0]["content"], row[side]).item()
        assert row["scores"][side] == pytest.approx(stock, abs=1e-4) == scored[side]


def test_the_saved_head_is_the_trained_one_in_a_new_process():
    trained = run("reward", steps=3)
    rows = read_lines(trained.path / "evaluation/after.jsonl")
    command = [
        sys.executable,
        "-m",
        "rlhf",
        "score",
        "--dtype=float32",
        "--reward",
        trained.path,
        "--data",
        write_lines("rows.jsonl", rows),
    ]
    scores = [json.loads(line)["chosen"] for line in subprocess.check_output(command, text=True).splitlines()]
    assert scores == pytest.approx([row["scores"]["chosen"] for row in rows], abs=1e-5)
    assert len(set(scores)) > 1


def test_a_reward_model_trained_on_raw_text_is_scored_on_raw_text():
    trained = run("reward", steps=3, raw_text=True)
    row = read_lines(trained.path / "evaluation/after.jsonl")[0]
    (scored,) = rlhf.score(rlhf.ScoreConfig(**EXACT), data=[row], reward=trained.path)
    assert scored["chosen"] == pytest.approx(row["scores"]["chosen"], abs=1e-5)


def test_a_reward_model_keeps_its_head_and_a_classifier_gets_a_new_one():
    first = run("reward", steps=3)
    assert run("reward", str(first.path), steps=1).summary["before"] == pytest.approx(first.summary["after"], abs=1e-5)
    classifier = save_model("classifier", tiny_classifier("bert", ("bad", "good")))
    assert run("reward", classifier, steps=1).summary["before"]["accuracy"] == 0.5
    with pytest.raises(rlhf.UserError, match="should be a causal language model"):
        run("sft", str(first.path))


def test_centring_pulls_scores_towards_zero():
    def offset(coef):
        trained = run("reward", tiny_classifier(), centring_coef=coef, epochs=2)
        rows = read_lines(trained.path / "evaluation/after.jsonl")
        return np.mean([(row["scores"]["chosen"] + row["scores"]["rejected"]) ** 2 for row in rows])

    assert offset(1.0) < offset(0.0) / 2


@pytest.mark.parametrize("stage", STAGES)
def test_rows_that_are_too_long_are_reported_and_never_cut(stage, capsys):
    rows = [*pairs(8), {"prompt": "?", "chosen": "x" * 50, "rejected": "y"}]
    assert run(stage, data=rows, max_length=40, eval_limit=0).summary["steps"] == 1
    assert "1 of 9 training rows are longer than 40 tokens (the first: data, row 9)" in capsys.readouterr().err
    with pytest.raises(rlhf.UserError, match=r"none is left\. Raise `max_length`"):
        run(stage, data=rows, max_length=5)


def test_held_out_accuracy_is_a_count_over_rows():
    trained = run("reward", tiny_classifier(), lr=0, steps=1, micro_batch_tokens=70, data=pairs(170))
    rows = read_lines(trained.path / "evaluation/after.jsonl")
    right = sum(row["scores"]["chosen"] > row["scores"]["rejected"] for row in rows)
    assert 0 < right < len(rows) == 17
    assert trained.summary["after"]["accuracy"] == right / 17


def test_the_reports_figures_on_a_worked_example():
    long, short = [assistant("long reply")], [assistant("no")]
    examples = [Example("", [user(f"Q{n}")], (long, short) if n else (short, long)) for n in range(4)]
    gap = np.log(3)  # a confidence of 75%
    metrics = agreement(ExampleTable.of(examples), np.array([-gap, gap, gap, gap]), np.zeros(4))
    assert metrics == pytest.approx(
        {
            "accuracy": 0.75,
            "accuracy_low": 0.25,
            "accuracy_high": 1,
            "calibration_error": 0,
            "longer_wins": 0.75,
            "length_correlation": 1,
        }
    )


def test_a_bad_margin_is_named():
    with pytest.raises(rlhf.UserError, match="row 2: 'margin' should be a number"):
        run("reward", data=[pairs(1)[0], pairs(2)[1] | {"margin": "wide"}], eval_limit=0)


def test_bfloat16_keeps_the_head_in_fp32():
    trained = run("reward", dtype="bfloat16", epochs=2)
    assert trained.summary["after"]["accuracy"] == 1
    assert load_file(trained.model / "model.safetensors")["score.weight"].dtype == torch.float32


def test_a_template_that_drops_reasoning_does_not_cut_the_reply():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    (turn,) = demonstration(ChatFormat(tokenizer), Example("", [user("Hi")], ([assistant("<think>Hm</think>Yo")],)))
    assert tokenizer.decode(turn.tokens) == "<think>Hm</think>Yo</s>"


def test_template_arguments_reach_the_template():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ greeting }}"
    chat_format = ChatFormat.of(
        rlhf.SFTConfig(template_kwargs='{"greeting": "Hi"}'), Pretrained(tiny_model()), tokenizer
    )
    assert chat_format.opening(Example("", [user("?")])).text == "Hi"


def test_the_export_stops_at_the_end_of_turn_that_it_was_taught():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ eos_token }}", "<unk>\\n")
    generation = run("sft", tokenizer=tokenizer, steps=1).model / "generation_config.json"
    assert json.loads(generation.read_text())["eos_token_id"] == [2, 3]


def newline_after_each_turn():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ eos_token }}", "{{ eos_token + '\\n' }}")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def last_token_read(result):
    """By stock transformers, which must also give the run's own score."""
    row = read_lines(result.path / "evaluation/after.jsonl")[0]
    score = stock_score(result.model, row["prompt"][0]["content"], row["chosen"])
    assert float(score) == pytest.approx(row["scores"]["chosen"], abs=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    tokens = tokenizer.apply_chat_template([user("?"), assistant("!")])["input_ids"]
    return tokenizer.decode([token for token in tokens if token != tokenizer.pad_token_id][-1])


def test_a_new_reward_model_is_read_at_the_end_of_turn():
    assert last_token_read(run("reward", tokenizer=newline_after_each_turn(), steps=2)) == "</s>"


def test_an_encoder_is_no_policy():
    with pytest.raises(rlhf.UserError, match="encoder cannot write text"):
        run("sft", tiny_model("bert"))


def test_computing_in_bfloat16_rounds_no_saved_weight():
    folder = save_model("model", tiny_model())
    exported = run("sft", folder, dtype="bfloat16", lr=0, steps=1).model
    assert_close(*(load_file(f"{each}/model.safetensors") for each in (folder, exported)), atol=0, rtol=0)


def test_the_head_is_fitted_before_the_first_step():
    fitted, plain = (run("reward", lr=0, steps=1, probe_rows=rows).summary["after"]["accuracy"] for rows in (1000, 0))
    assert plain == 0.5 < 0.8 <= fitted


def test_a_new_reward_model_is_read_at_the_end_of_the_turn_by_stock_transformers_too():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template = tokenizer.chat_template.replace("eos_token }}", "eos_token + '\\n' }}")
    tokenizer.pad_token = tokenizer.eos_token
    config = rlhf.RewardConfig(steps=2, lr=1e-2, **EXACT)
    run = rlhf.reward(config, model=tiny_model(), tokenizer=tokenizer, data=pairs(30))
    assert (tokenizer.chat_template, tokenizer.pad_token) == (template, "</s>")

    row = read_lines(run.path / "evaluation/after.jsonl")[0]
    exported = AutoTokenizer.from_pretrained(run.model)
    chats = [
        [*row["prompt"], {"role": "assistant", "content": row[side] + tail}]
        for side, tail in (("chosen", ""), ("rejected", "...."))
    ]
    assert exported.apply_chat_template(chats[0], tokenize=False).endswith(f"</s>\na:{row['chosen']}</s>")
    padded = exported.apply_chat_template(chats, padding=True, return_tensors="pt")
    scores = AutoModelForSequenceClassification.from_pretrained(run.model)(**padded).logits
    assert scores[0].item() == pytest.approx(row["scores"]["chosen"], abs=1e-4)


def test_dpo_runs_its_reference_once_a_row():
    config = rlhf.DPOConfig(batch_size=4, epochs=3, lr=1e-2)
    given = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "data": pairs(8), "eval_data": pairs(12)[8:]}
    trainer, replies = trainer_of(DPO, config, given), []
    reference = trainer.policy.reference_logprobs
    trainer.policy.reference_logprobs = lambda texts: replies.extend(texts) or reference(texts)
    for _ in range(6):
        trainer.evaluate()
        trainer.train_step()
    assert len(replies) == 2 * 12
    cached = trainer.evaluate().metrics["loss"]
    trainer.references["held_out"].fill_(1.0)
    assert trainer.evaluate().metrics["loss"] == pytest.approx(cached, abs=1e-6)
