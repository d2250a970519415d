"""The `math` reward, and what `gsm8k` does with mathematics."""

import pytest

import rlhf
from rlhf.rewards import math_answers

ANSWERS = [
    (r"3\sqrt{7}", r"\boxed{3\sqrt{7}}", 1),
    (r"3\sqrt{7}", r"\boxed{\sqrt{63}}", 1),
    (r"3\sqrt{7}", r"\boxed{7}", 0),
    (r"\frac{\pi}{4}", r"\boxed{4}", 0),
    (r"5\pi", r"\boxed{5}", 0),
    ("(2, 9)", r"\boxed{(2, 9)}", 1),
    ("(2, 9)", "It is 9", 0),
    ("x^2+1", r"\boxed{1}", 0),
    ("x^2+1", "#### 1 + x^2", 1),
    (r"\frac{-1}{3}", r"\boxed{3}", 0),
    (r"\frac34", r"\boxed{\frac{3}{4}}", 1),
    (r"-\frac{1}{2}", r"\boxed{-0.5}", 1),
    ("1 200", "It is 1200.", 1),
    ("1 200", "It is 200.", 0),
    ("1.5e3", "It is 1,500.", 1),
    ("1.5e3", "It is 3.", 0),
    (r"Halve it, to get $\boxed{\frac{1}{2}}$.", "So 0.5", 1),
    ("4", "<think>Is it \\boxed{4}? No.</think>It is 5.", 0),
    ("4", "", 0),
    (r"3\sqrt{7} square units", r"\boxed{3}", 0),
    (r"3\sqrt{7} square units", r"Answer: 3\sqrt{7}", 1),
    ("18 dollars", "It costs $18.", 1),
    (r"So $\boxed{\textbf{(C)}\ 5}$.", r"\boxed{5}", 1),
    ("1, 2", r"$x = \boxed{2}$ or $x = \boxed{1}$", 1),
    ("2", r"\boxed{1} or \boxed{2}", 0),
    ("east", r"\boxed{seat}", 0),
    ("east", r"\boxed{\text{east}}", 1),
    ("52_8", r"\boxed{52_6}", 0),
]
NUMBERS = [
    ("2", r"\boxed{\sqrt{2}}", 0),
    ("7", r"So it is 3\sqrt{7}", 0),
    (r"2\frac{1}{2}", r"\boxed{2.5}", 1),
    ("10.5", r"\boxed{2\frac{1}{2}}", 0),
    ("5", "<think>Hm</think><answer>5</answer>", 1),
    ("5", r"<think>Maybe \boxed{5}, or maybe", 0),
    ("18", r"<think>\boxed{17}</think> The answer is 18.", 1),
    ("18", "#### 18\nThat took 3 steps", 1),
    ("18", "#### 9 * 2 = 18", 1),
    ("18", "\\boxed{18}\n\n#### Step 4", 1),
    ("18", r"\boxed{\text{18 dollars}}", 1),
    ("18", r"\boxed{18 \text{ cm}^2}", 1),
    ("18", r"\boxed{18}. Put it in \boxed{}.", 1),
    ("5", "Part: \\boxed{3}.\nSo \\boxed{5}", 1),
    ("3", r"Answer: 3\sqrt{7}", 0),
    ("12", r"\boxed{\frac12}", 0),
    ("3", r"\boxed{- 3}", 0),
    ("3", "It is –3", 0),
    ("5", r"\boxed{5x}", 0),
    ("-3", "答案是-3", 1),
    ("3", "答案是-3", 0),
    ("-3", "答えは-3です", 1),
    ("18", "答案是１８。", 1),
    ("2.5", "Die Antwort ist 2,5", 1),
    ("200", "It is 1 200.", 0),
    ("1500", "It is 1.5e3.", 1),
    ("Two and two make four.\n#### 4", "2 + 2 = 4", 1),
    (0.00001, "It is 0.00001", 1),
]


def scored(reward, cases):
    rows = [{"prompt": "?", "answer": gold, "completion": reply} for gold, reply, _ in cases]
    scores = rlhf.score(rlhf.ScoreConfig(), data=rows, reward=reward)
    return [(gold, reply, score["reward"]) for (gold, reply, _), score in zip(cases, scores, strict=True)]


@pytest.mark.parametrize(("reward", "cases"), [("math", ANSWERS + NUMBERS), ("gsm8k", NUMBERS)])
def test_answers(reward, cases):
    assert [case for case in scored(reward, cases) if case not in cases] == []


@pytest.mark.parametrize("gold", [r"3\sqrt{7}", "(2, 9)", "x^2+1", "1 200", "1.5e3", "3 or 4"])
def test_gsm8k_refuses_a_gold_that_is_not_a_plain_number(gold):
    with pytest.raises(rlhf.UserError, match=r"use `reward=\[.math"):
        scored("gsm8k", [(gold, "7", 0)])


@pytest.mark.parametrize("reward", ["gsm8k", "math"])
def test_a_gold_that_is_an_object_is_refused(reward):
    with pytest.raises(rlhf.UserError, match="needs one answer"):
        scored(reward, [({"value": 4, "id": 7}, "7", 0)])


def test_a_prefill_is_part_of_the_answer():
    prompt = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is -"}]
    rows = [{"prompt": prompt, "completion": "3", "answer": gold} for gold in ("-3", "3")]
    assert [each["reward"] for each in rlhf.score(rlhf.ScoreConfig(), data=rows, reward="gsm8k")] == [1, 0]


def test_an_answer_that_takes_for_ever_scores_0_and_the_next_is_still_scored(monkeypatch, capsys):
    monkeypatch.setattr(math_answers, "SECONDS_PER_REPLY", 2.0)
    cases = [("4", r"\boxed{9^{9^{9^{9}}}}", 0), ("4", "It is 4.", 1)]
    assert scored("math", cases) == cases
    assert "gave up on 1 of 2 replies" in capsys.readouterr().err
