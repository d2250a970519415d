"""Activations that are dropped and worked out again must give the very same gradients."""

from contextlib import nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.tiny import FAST_FAMILIES, tiny_model
from rlhf.model.kernels.activations import fewer_activations
from rlhf.types import Continuation
from tests.rlhf.support import grpo_trainer, network_of, objects

TEXTS = [Continuation([1, 20, 21], [4 + place % 90 for place in range(length)]) for length in (100, 7)]


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_sparse and not function._schema.returns[0].alias_info:
            self.sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        return result

    def live_bytes(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def kept_and_gradients(model, dtype=torch.float32):
    network = network_of(model, dtype)
    with Allocations() as allocations:
        loss = network.states(TEXTS).sin().sum()
    return allocations.live_bytes(), torch.autograd.grad(loss, list(network.model.base_model.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_gradients_are_the_same_bit_for_bit(family, dtype, monkeypatch):
    model = tiny_model(family)
    _, lean = kept_and_gradients(model, dtype)
    monkeypatch.setattr("rlhf.model.network.fewer_activations", nullcontext)
    assert_close(lean, kept_and_gradients(model, dtype)[1], atol=0, rtol=0)


def test_a_llama_keeps_far_less(monkeypatch):
    lean, _ = kept_and_gradients(tiny_model())
    monkeypatch.setattr("rlhf.model.network.fewer_activations", nullcontext)
    monkeypatch.setattr("rlhf.model.parity.fuse_layers", lambda *_: [])
    assert lean < 0.65 * kept_and_gradients(tiny_model())[0]


def test_a_pass_that_is_abandoned_frees_its_activations_at_once():
    network = network_of(tiny_model())
    with Allocations() as allocations:
        network.states(TEXTS)
    assert allocations.live_bytes() == 0


def test_a_product_that_was_changed_behind_autograds_back_is_kept():
    left, right, weight = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0, 1.0))
    with fewer_activations():
        product = left * right
        with torch.no_grad():
            product.clamp_(max=5)
        (product * weight).backward()
    assert weight.grad == 5


def test_a_kept_tensor_that_is_changed_afterwards_is_an_error_as_usual():
    with fewer_activations():
        loss = torch.ones(1, requires_grad=True).exp().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_backward_pass_makes_nothing_as_large_as_the_embedding(monkeypatch):
    monkeypatch.setattr("rlhf.model.kernels.head.chunk_width", lambda hidden: 100)
    trainer = grpo_trainer(objects(tiny_model(vocab_size=5000)), lora_rank=0)
    loss = trainer.network.logprobs(TEXTS[1:]).sum()
    largest = max(each.nbytes for each in trainer.optimizer.gradients().values())
    with Allocations() as allocations:
        trainer.optimizer.backward(loss)
    assert max(allocations.sizes.values()) < largest / 4


def test_no_gradient_is_held_between_updates():
    trainer = grpo_trainer(lora_rank=0)
    assert trainer.train_step().metrics["grad_norm"] > 0
    assert all(weight.grad is None for weight in trainer.optimizer.weights.values())
