import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from classic.core.advantages import gae, group_advantages, whiten
from classic.core.returns import discounted_returns, td_target


@given(st.lists(st.tuples(st.floats(-10, 10), st.booleans()), min_size=1, max_size=70), st.floats(0, 1))
def test_returns_equal_the_plain_recursion(steps, gamma):
    expected, following = [], 0.0
    for reward, ended in reversed(steps):
        following = reward + (0.0 if ended else gamma * following)
        expected.insert(0, following)
    rewards, ended = zip(*steps, strict=True)
    actual = discounted_returns(tensor(rewards, dtype=torch.float64), tensor(ended), gamma)
    assert actual.tolist() == pytest.approx(expected, abs=1e-9)


def test_target_bootstraps_at_a_time_limit_but_not_at_termination():
    assert td_target(tensor([1.0, 1.0]), tensor([10.0, 10.0]), tensor([False, True]), 0.9).tolist() == [10, 1]


def test_target_carries_no_gradient():
    assert not td_target(torch.ones(1), torch.ones(1, requires_grad=True), tensor([False]), 0.9).requires_grad


def test_gae_spreads_a_final_score_backwards():
    last, zeros = tensor([False, False, True]), torch.zeros(3)
    assert gae(tensor([0.0, 0, 1]), zeros, zeros, last, last, 1.0, 0.5).tolist() == [0.25, 0.5, 1]


@pytest.mark.parametrize(("terminated", "expected"), [(False, 10.0), (True, 1.0)])
def test_the_next_episode_never_reaches_an_advantage(terminated, expected):
    ended = tensor([True, False])
    advantages = gae(tensor([1.0, 500]), torch.zeros(2), tensor([10.0, 7]), ended & terminated, ended, 0.9, 0.95)
    assert advantages[0] == expected


@given(st.floats(-1e6, 1e6, width=32), st.integers(2, 33), st.booleans())
def test_equal_rewards_give_exactly_zero(reward, size, divide):
    assert not group_advantages(torch.full((1, size), reward), divide_by_std=divide).any()


def test_eight_rewards_of_035_give_exactly_zero():
    assert not group_advantages(torch.full((1, 8), 0.35)).any()


def test_missing_rewards_join_no_statistic():
    rewards = tensor([[1, math.nan, 3], [math.nan] * 3, [math.nan, 5, math.nan]])
    assert group_advantages(rewards, divide_by_std=False).tolist() == [[-1, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert_close(group_advantages(rewards)[0], tensor([-1.0, 0, 1]) / (math.sqrt(2) + 1e-4))


def test_leave_one_out_uses_the_mean_of_the_others():
    advantages = group_advantages(tensor([[1.0, 2, 6]]), divide_by_std=False, leave_one_out=True)
    assert_close(advantages, tensor([[1 - 4.0, 2 - 3.5, 6 - 1.5]]))


def test_whitening():
    assert_close(whiten(tensor([1.0, 2, 3])), tensor([-1.0, 0, 1]))
    assert whiten(tensor([4.0])).tolist() == [4]
