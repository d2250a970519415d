import functools
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import trl.rewards
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.rewards.gsm8k import final_answer
from tests.rlhf.support import save_model

ROWS = [{"prompt": f"Q{n}", "completion": f"It is {n}", "answer": "2", "topic": "sums"} for n in (1, 2, 3)]


def scores(reward, rows=ROWS):
    return [row["reward"] for row in rlhf.score(rlhf.ScoreConfig(), data=rows, reward=reward)]


@pytest.mark.parametrize(
    ("reply", "gold", "expected"),
    [
        *[
            (reply + prose, "#### 2125", 1)
            for reply in (
                "#### 2,125",
                "#### $2125.00",
                r"\boxed{2125}",
                r"$\boxed{\$2{,}125}$",
                "#### **2125**",
            )
            for prose in ("", ". That took 3 steps.", "\nI hope 100% that it helps.")
        ],
        ("So 2000 + 125 = 2125.", "2,125", 1),
        ("#### The answer is 7, as 3 + 4 shows", "7", 1),
        ("#### 5\nNo, wait.\n#### 7", 7, 1),
        ("#### -3", "3", 0),
        ("#### 3", "#### -3", 0),
        ("It falls to −3", "-3", 1),
        ("She owes -$3", "-3", 1),
        ("10-3", "3", 1),
        ("1 2 3 2125 4 5", "2125", 0),
        ("#### 2125, 2126, 2127", "2125", 0),
        ("#### 2125 or 7", "2125", 0),
        (r"\boxed{1, 2, 2125}", "2125", 0),
        ("#### 7\nOr 2125", "2125", 0),
        (r"\boxed{\frac{1}{2}}", 0.5, 1),
        ("#### 21.25", "2125", 0),
        ("#### 1. Find the cost\n#### 2. Add it up\nThe total is 72.", "72", 1),
        ("No idea.", "0", 0),
        ("9" * 9000, "9", 0),
    ],
)
def test_gsm8k(reply, gold, expected):
    assert scores("gsm8k", [{"prompt": "?", "completion": reply, "answer": gold}]) == [expected]


@given(
    st.integers(-(10**9), 10**9),
    st.sampled_from(["#### {:,}", "so {}.", "\\boxed{{{}}}", "#### {:,}.00 in all"]),
)
def test_any_integer_is_read_back(number, form):
    assert final_answer(form.format(number)) == Fraction(number)


def test_strict_demands_the_hashes():
    assert [final_answer(text, strict=True) for text in ("4", r"\boxed{4}", "#### 4")] == [None, None, 4]


def test_a_function_gets_what_trl_would_give_it():
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        return [0] * 3

    scores(spy)
    assert seen["prompts"] == ["Q1", "Q2", "Q3"]
    assert seen["completions"] == ["It is 1", "It is 2", "It is 3"]
    assert seen["topic"] == ["sums"] * 3
    assert seen["trainer_state"].global_step == 0


def test_trls_own_functions_work_on_conversations():
    prompt = [{"role": "user", "content": "?"}]
    rows = [{"prompt": prompt, "completion": text} for text in ("<think>\nHm\n</think>\nYes", "Yes")]
    assert scores(trl.rewards.think_format_reward, rows) == [1, 0]


async def later(completions):
    return [1.0] * len(completions)


@pytest.mark.parametrize(
    "function",
    [
        later,
        lambda completions: np.ones(3),
        lambda completions: list(torch.ones(3)),
        functools.partial(lambda value, prompts: [value] * 3, True),
    ],
)
def test_other_kinds_of_function_and_number(function):
    assert scores(function) == [1, 1, 1]


def test_parts_are_weighted_and_none_leaves_a_part_out():
    Path("mine.py").write_text("def odd(prompts, **_):\n    return [1.0, None, 3.0]\n")
    assert scores(["gsm8k=10", "mine.py:odd=0.5"]) == [0.5, 10, 1.5]
    assert scores("mine.py:odd") == [1, None, 3]


@pytest.mark.parametrize(
    ("result", "told"),
    [
        (lambda texts: [0, math.inf, 0], "returned inf for data, row 2"),
        (lambda texts: [0, 0, math.nan], "returned nan for data, row 3"),
        (lambda texts: ["1", 0, 0], "returned '1' for data, row 1"),
        (lambda texts: [[1]] * 3, r"returned \[1\] for data, row 1"),
        (lambda texts: [0, 0], "a list of 2 for the 3 completions from data, row 1"),
        (lambda texts: 1.0, "returned 1.0 for the 3 completions from data, row 1"),
        (lambda texts: [1 / (int(text[-1]) - 2) for text in texts], "data, row 2: ZeroDivisionError"),
    ],
)
def test_a_broken_function_is_named_with_the_row(result, told):
    def broken(completions):
        return result(completions)

    with pytest.raises(rlhf.UserError, match=f"broken.*{told}"):
        scores(broken)


@pytest.mark.parametrize(
    ("reward", "told"),
    [
        (lambda completions, solution: [], "takes 'solution'.*'answer', 'topic'"),
        ("absent.py:f", "no file absent.py"),
        ("fine.py:other", "no function or class 'other'. It has: 'f'"),
        ("typo.py:f", "does not load: SyntaxError"),
        ("gsm9k", "gsm9k"),
        ([], "Give `reward`"),
    ],
)
def test_a_reward_that_cannot_be_used(reward, told):
    Path("fine.py").write_text("def f(): ...")
    Path("typo.py").write_text("def f(:")
    with pytest.raises(rlhf.UserError, match=told):
        scores(reward)


@pytest.mark.parametrize(
    ("gold", "told"),
    [({}, "'answer' column"), ({"answer": "many"}, "a number"), ({"answer": "2,5"}, "decimal comma")],
)
def test_gsm8k_needs_a_gold_number(gold, told):
    with pytest.raises(rlhf.UserError, match=f"row 2.*{told}"):
        scores("gsm8k", [ROWS[0], {"prompt": "?", "completion": "1", **gold}])


def test_token_ids_are_real_or_an_error():
    def length(completion_ids):
        return [len(ids) for ids in completion_ids]

    with pytest.raises(rlhf.UserError, match="Give `model`"):
        scores(length)
    config = rlhf.ScoreConfig(model=save_model("model"))
    assert list(rlhf.score(config, data=ROWS[:1], reward=length)) == [{"reward": 7}]


def test_a_function_gets_the_columns_that_made_the_prompt_under_their_own_names():
    def echo(Question, system):
        return [len(Question[0] + system[0])]

    assert scores(echo, [{"Question": "Why?", "system": "Hm", "completion": "So"}]) == [6]


def test_brevity_costs_a_hundredth_per_token():
    config, rows = (
        rlhf.ScoreConfig(model=save_model("model"), reward=("brevity=0.5",)),
        [{"prompt": "Hi", "completion": "four"}],
    )
    assert list(rlhf.score(config, data=rows)) == [{"reward": -0.02}]
