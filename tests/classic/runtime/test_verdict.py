"""The verdict keeps its level, finds real differences, and agrees with tests worked out on paper."""

import itertools
import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from classic.runtime.statistics import difference_p_value, expected_best, mean_interval
from classic.runtime.verdict import compare, verdict

TRIALS = int(os.environ.get("TRIALS", "1000"))


def outcome(before, after, figure="reward", groups=None):
    return compare(figure, before, after, "prompts", groups)[0].outcome


def right_or_wrong(rows, gain=0.0):
    def draw(random):
        chances = random.beta(1, 2, rows) * 0.8
        return random.random(rows) < chances, random.random(rows) < chances + gain, None

    return draw


def heavy_tailed(rows, gain=0.0):
    return lambda random: (random.lognormal(0, 1.5, rows), random.lognormal(gain, 1.5, rows), None)


def many_rows_a_prompt(random):
    """Each model happens to suit each prompt more or less, in all of its rows."""
    prompts = np.arange(15).repeat(8)
    return *(random.normal(size=15)[prompts] + 0.1 * random.normal(size=120) for _ in range(2)), prompts


def share_called(wanted, draw, trials):
    random = np.random.default_rng(1)
    drawn = (draw(random) for _ in range(trials))
    share = np.mean([outcome(before, after, groups=groups) in wanted for before, after, groups in drawn])
    print(f"{share:.1%} of {trials} were called {' or '.join(sorted(wanted))}")
    return share


@pytest.mark.parametrize(
    "draw", [right_or_wrong(12), right_or_wrong(100), heavy_tailed(8), heavy_tailed(50), many_rows_a_prompt]
)
def test_equal_models_are_called_different_no_more_than_one_time_in_twenty(draw):
    noise = math.sqrt(0.05 * 0.95 / TRIALS)
    assert share_called({"better", "worse"}, draw, TRIALS) <= 0.05 + 2 * noise


@pytest.mark.parametrize("draw", [right_or_wrong(200, gain=0.15), heavy_tailed(200, gain=1.0)])
def test_a_real_difference_is_found(draw):
    assert share_called({"better"}, draw, TRIALS // 10) >= 0.8


@pytest.mark.parametrize(
    ("gained", "lost", "expected"),
    # McNemar's exact p: 0.06, 0.03, 0.11, 0.02 and 0.02.
    [(5, 0, "not distinguishable"), (6, 0, "better"), (8, 2, "not distinguishable"), (9, 1, "better"), (1, 9, "worse")],
)
def test_on_right_and_wrong_answers_it_is_mcnemars_test(gained, lost, expected):
    assert outcome([0] * gained + [1] * lost + [1] * 50, [1] * gained + [0] * lost + [1] * 50) == expected


def test_a_lower_loss_is_better_and_counts_by_tokens():
    (found,) = compare("loss", [4, 30] * 5, [2, 10] * 5, "prompts", weights=[2, 10] * 5)
    assert (found.outcome, found.before, found.after) == ("better", pytest.approx(34 / 12), 1)


def test_few_rows_prove_nothing_and_rows_with_no_score_are_left_out():
    found = verdict(compare("accuracy", [0, 0, None, 0], [1, 1, 1, None], "prompts"))
    expected = "Not distinguishable: accuracy 0.0% → 100.0%, +100.0 points (prompts: 2; "
    expected += "too few for an interval; left out for want of a score: 2 rows)."
    assert found["text"] == expected
    assert verdict(compare("reward", [None], [1], "prompts"))["outcome"] == "unknown"


def test_a_figure_that_disagrees_is_in_the_line():
    found = verdict([*compare("judge", [1] * 9, [0] * 9, "prompts"), *compare("reward", [0] * 9, [2] * 9, "prompts")])
    assert found["outcome"] == "worse"
    assert "But better by reward 0 → 2" in found["text"]


def test_over_seeds_it_is_mann_and_whitneys_test():
    assert difference_p_value([5, 6, 7, 8], [1, 2, 3, 4]) == pytest.approx(2 / 70)
    assert difference_p_value([4, 6, 7, 800], [1, 2, 3, 5]) == pytest.approx(4 / 70)
    assert difference_p_value([500] * 5, [500] * 5) == 1
    assert difference_p_value(range(10, 30), range(20)) < 0.01


def test_none_right_of_twenty_is_not_a_certain_zero():
    assert mean_interval([0] * 20, range(20)) == pytest.approx((0, 0.1611), abs=1e-4)  # z² / (n + z²)
    assert mean_interval([0] * 320, np.arange(20).repeat(16)) == pytest.approx((0, 0.1611), abs=1e-4)
    assert "none changed" in str(compare("accuracy", [0] * 20, [0] * 20, "prompts")[0])


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=7), st.data())
def test_best_of_k_is_the_mean_over_every_choice(scores, data):
    k = data.draw(st.integers(1, len(scores)))
    expected = np.mean([max(each) for each in itertools.combinations(scores, k)])
    assert expected_best(np.array(scores, float), k) == pytest.approx(expected)
