"""The public way beside each private API gives the same result."""

import pytest
import torch
from torch.testing import assert_close

from classic.runtime.kernels import private


def adam_after_two_steps(weight):
    state = weight.detach().clone(), torch.zeros(6), torch.zeros(6), torch.zeros(())
    for _ in range(2):
        private.adam_step(state[0], state[0].sin(), *state[1:], 0.1, 1e-8)
    return state


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("_FLATTEN", lambda weight: private.flatten([weight.view(2, 3).T, weight])),
        ("_AUTOGRAD_ENGINE", lambda weight: private.gradients_of_mean(weight.sin(), (weight,))),
        ("_SOFTMAX_BACKWARD", lambda weight: private.softmax_backward(weight.cos(), weight.softmax(-1))),
        ("_FUSED_ADAM", adam_after_two_steps),
    ],
)
def test_without_it(name, use, monkeypatch):
    weight = torch.linspace(-1, 2, 6, requires_grad=True)
    expected = use(weight)
    monkeypatch.setattr(private, name, None)
    assert_close(use(weight), expected)
