import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from classic.core.kl import KLController, k1, k2, k3, kl_penalty
from classic.core.policy import clipped_surrogate, sampler_correction, sequence_log_ratio
from classic.core.value import clipped_value_loss, value_loss, value_slope
from classic.core.weights import loss_weights


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.56, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.5, -2, 3, 3)],
)
def test_clipped_surrogate(ratio, advantage, loss, slope):
    log_ratio = tensor(math.log(ratio), requires_grad=True)
    actual = clipped_surrogate(log_ratio, tensor(float(advantage)), 0.2, 0.28)
    actual.backward()
    assert (actual.item(), log_ratio.grad.item()) == pytest.approx((loss, slope))


def test_a_huge_log_ratio_with_no_weight_changes_no_gradient():
    current = tensor([0.1, 1e4, -1e4], requires_grad=True)
    zeros = torch.zeros(3)
    losses = clipped_surrogate(current, -torch.ones(3), 0.2, 0.2) + kl_penalty(current, zeros, zeros)
    (losses * tensor([1.0, 0, 0])).sum().backward()
    assert current.grad.tolist() == pytest.approx([1.1 * math.exp(0.1), 0, 0])


def test_sequence_ratio_is_the_mean_within_each_sequence():
    assert sequence_log_ratio(tensor([1.0, 3, 5]), tensor([2, 1])).tolist() == [2, 2, 5]


def test_sampler_correction_is_truncated():
    assert_close(sampler_correction(tensor([0.2, 0.9]).log(), tensor([0.4, 0.1]).log()), tensor([0.5, 2]))


def test_value_losses():
    assert value_loss(tensor(3.0), tensor(1.0)) == 2
    clipped = clipped_value_loss(tensor([1.0, -1]), torch.zeros(2), torch.ones(2), 0.2)
    assert clipped.tolist() == pytest.approx([0.32, 2])


def test_the_value_slope_is_the_value_losses_derivative():
    values, targets = torch.linspace(-50, 50, 201, requires_grad=True), torch.ones(201)
    assert torch.equal(value_slope(values, targets), *torch.autograd.grad(value_loss(values, targets).sum(), values))


class TestKLByEnumeration:
    logits = tensor([0.3, -1.0, 1.2], dtype=torch.float64, requires_grad=True)
    reference = tensor([1.0, 0.5, -0.5], dtype=torch.float64).log_softmax(0)

    def expected_value_and_gradient(self, loss):
        current = self.logits.log_softmax(0)
        total = (current.exp().detach() * loss(current)).sum()
        return total.detach(), torch.autograd.grad(total, self.logits)[0]

    def exact(self, forward):
        current = self.logits.log_softmax(0)
        p, q = (self.reference, current) if forward else (current, self.reference)
        kl = (p.exp() * (p - q)).sum()
        return kl.detach(), torch.autograd.grad(kl, self.logits)[0]

    def test_k1_is_unbiased_with_no_gradient(self):
        value, gradient = self.expected_value_and_gradient(lambda current: k1(current, self.reference))
        assert_close((value, gradient), (self.exact(False)[0], torch.zeros_like(gradient)))

    def test_k2_has_the_right_gradient(self):
        assert_close(self.expected_value_and_gradient(lambda c: k2(c, self.reference))[1], self.exact(False)[1])

    def test_plain_k3_has_the_gradient_of_the_other_kl(self):
        actual = self.expected_value_and_gradient(lambda current: k3(current, self.reference))
        assert_close(actual, (self.exact(False)[0], self.exact(True)[1]))

    def test_the_penalty_has_the_right_value_and_gradient(self):
        actual = self.expected_value_and_gradient(lambda c: kl_penalty(c, c.detach(), self.reference))
        assert_close(actual, self.exact(False))


@pytest.mark.parametrize(("target", "kl", "coef"), [(None, 9, 1), (2, 9, 1.02), (2, 0, 0.98), (2, 2.2, 1.01)])
def test_controller(target, kl, coef):
    controller = KLController(1.0, target)
    controller.update(kl)
    assert controller.coef == pytest.approx(coef)


@pytest.mark.parametrize(("average", "expected"), [("token", 1), ("sequence", 2), ("constant", 0.4)])
def test_weights_for_token_losses_of_4_and_0_0_0(average, expected):
    lengths = tensor([1, 3])
    weights = loss_weights(lengths, average, max_length=5).repeat_interleave(lengths)
    assert (weights * tensor([4.0, 0, 0, 0])).sum() == pytest.approx(expected)
