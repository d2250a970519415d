"""Reward models and classifiers as rewards."""

import peft
import pytest
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

import rlhf
from benchmarks.tiny import tiny_tokenizer
from tests.helpers import read_lines
from tests.rlhf.support import EXACT, objects, run_grpo, save_model, stock_score, tiny_classifier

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


def pair_tokenizer():
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    tokenizer.backend_tokenizer.save("pair.json")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_file="pair.json", pad_token="<pad>", sep_token="</s>", model_input_names=names
    )


def test_a_cross_encoder_is_given_the_prompt_and_the_reply_as_a_pair():
    model, tokenizer = tiny_classifier("bert"), pair_tokenizer()

    def stock(*texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits.item()

    as_pair, joined = ([pytest.approx(each, abs=1e-5)] for each in (stock("Say", "a"), stock("Saya")))
    plain = save_model("plain", model, tokenizer)
    model.config.sentence_transformers = {"version": "4"}
    crossed = save_model("crossed", model, tokenizer)
    assert as_pair != joined
    assert scores(crossed, ROWS[:1]) == as_pair == scores(f"{plain}@pair", ROWS[:1])
    assert scores(plain, ROWS[:1]) == joined == scores(f"{crossed}@text", ROWS[:1])


def test_a_regressions_output_is_not_made_a_probability():
    model = tiny_classifier("bert", ("helpful", "long"), problem_type="regression")
    folder = save_model("rater", model, tiny_tokenizer(chat=False))
    assert scores("rater:long") == pytest.approx([each[1].item() for each in stock_scores(folder)], abs=1e-5)


def test_roberta_reads_fewer_tokens_than_it_has_positions():
    model = tiny_classifier("roberta", max_position_embeddings=34, pad_token_id=1)
    folder = save_model("model", model, tiny_tokenizer(chat=False))
    rows = [{"prompt": "?", "completion": "x" * (tokens - 2)} for tokens in (32, 33)]
    assert [score is None for score in scores(folder, rows)] == [False, True]
