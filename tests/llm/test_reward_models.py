"""Reward models and classifiers as rewards."""

import peft
import pytest
from transformers import AutoModelForSequenceClassification

import rlhf
from benchmarks.tiny import tiny_tokenizer
from tests.helpers import read_lines
from tests.llm.support import EXACT, objects, run_grpo, save_model, stock_score, tiny_classifier

ROWS = [{"prompt": "Say", "completion": text} for text in ("a", "a longer one", "with <pad> inside", "")]


def scores(reward, rows=ROWS):
    return [row["reward"] for row in rlhf.score(rlhf.ScoreConfig(**EXACT), data=rows, reward=reward)]


def stock_scores(folder, rows=ROWS):
    return [stock_score(folder, row["prompt"], row["completion"]) for row in rows]


@pytest.mark.parametrize("pad", [0, 2, None])
@pytest.mark.parametrize(("family", "chat"), [("llama", True), ("gpt2", False), ("bloom", True)])
def test_the_score_is_read_where_stock_transformers_reads_it(family, chat, pad):
    folder = save_model("model", tiny_classifier(family, pad_token_id=pad), tiny_tokenizer(chat=chat))
    assert scores(folder) == pytest.approx([each.item() for each in stock_scores(folder)], abs=1e-5)


def test_a_classifiers_label_gives_its_probability():
    folder = save_model("mood", tiny_classifier("bert", ("SAD", "GLAD")), tiny_tokenizer(chat=False))
    expected = [each.softmax(0)[1].item() for each in stock_scores(folder)]
    assert scores("mood:glad") == pytest.approx(expected, abs=1e-5)
    assert scores("mood:SAD=2") == pytest.approx([2 - 2 * each for each in expected], abs=1e-5)
    for reward in ("mood", "mood:ANGRY"):
        with pytest.raises(rlhf.UserError, match="has the labels 'SAD', 'GLAD'"):
            scores(reward)


def test_a_reward_model_as_an_object_or_an_adapter(tmp_path):
    base = save_model(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    adapted.save_pretrained("adapter")
    from_object = scores(adapted)
    expected = [each.item() for each in stock_scores(save_model("merged", adapted.merge_and_unload()))]
    assert scores("adapter") == pytest.approx(expected, abs=1e-4) == from_object


def test_a_plain_language_model_is_no_reward():
    with pytest.raises(rlhf.UserError, match="not a reward model"):
        scores(save_model("model"))


def test_a_reply_too_long_for_the_reward_model_is_not_cut(capsys):
    folder = save_model("model", tiny_classifier(max_position_embeddings=14))
    assert [each is None for each in scores([folder, "finished"])] == [False, True, True, False]
    assert "2 replies are longer than the 14 tokens" in capsys.readouterr().err


def test_in_the_loop_another_tokenizer_scores_as_it_does_alone_and_the_judge_is_only_watched():
    other = tiny_tokenizer(chat=False)
    other.add_tokens(["Count", " to "])
    folder = save_model("other", tiny_classifier("gpt2", vocab_size=len(other)), other)
    save_model("mood", tiny_classifier("bert", ("SAD", "GLAD")), tiny_tokenizer(chat=False))
    given = objects(reward=[folder, "finished=0.5"])
    plain, judged = (run_grpo(given, eval_limit=2, judge=judge) for judge in ([], ["mood:GLAD"]))

    samples = read_lines(judged.path / "samples.jsonl")
    assert samples == read_lines(plain.path / "samples.jsonl")
    alone = [each.item() for each in stock_scores(folder, samples)]
    assert [row["reward/other"] for row in samples] == pytest.approx(alone, abs=1e-5)
    held_out = read_lines(judged.path / "evaluation/after.jsonl")
    assert [row["judge"] for row in held_out] == pytest.approx(scores("mood:GLAD", held_out), abs=1e-5)
    assert {"judge", "judge_glad_rate"} <= judged.summary["after"].keys()
