"""The optimiser, on one process or several, over whole weights or sharded ones."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from classic.runtime.system.guards import GradientGuard
from rlhf.config import TrainConfig
from rlhf.distributed.processes import Distributed
from rlhf.model.kernels.precision import drop_rounded_copies
from rlhf.model.sharding import full_tensor, laid_out_like
from rlhf.training.loss_scale import LossScale


class Optimizer:
    """Turns the gradients that micro-batches have piled up, on any number of processes, into one step.

    Losses are weighted over the whole step beforehand, so gradients are summed, never averaged. Without FSDP they
    are all-reduced in `step` and not during backward, so a process may run any number of backward passes, or none.
    """

    def __init__(self, modules: Iterable[nn.Module], config: TrainConfig, distributed: Distributed) -> None:
        self.distributed, self.max_grad_norm = distributed, config.max_grad_norm
        trained = nn.ModuleList(modules)
        self.weights = {name: weight for name, weight in trained.named_parameters() if weight.requires_grad}
        weights = list(self.weights.values())
        self.adamw = torch.optim.AdamW(weights, eps=config.adam_eps, weight_decay=config.weight_decay, fused=True)
        self.guard = GradientGuard("Start again with a lower --lr.")
        self.loss_scale = LossScale() if distributed.dtype == torch.float16 else None
        if distributed.size > 1 and not distributed.shards:  # one vector, for one all-reduce
            sizes = [weight.numel() for weight in weights]
            self._flat_gradient = weights[0].new_zeros(sum(sizes))
            for weight, part in zip(weights, self._flat_gradient.split(sizes), strict=True):
                weight.grad = part.view_as(weight)
        for layer in trained.modules():
            # Its gradient then comes as a few rows to add, and not as a table that is nearly all zeros.
            if isinstance(layer, nn.Embedding) and layer.weight.is_cpu and not distributed.shards:
                layer.sparse = not layer.scale_grad_by_freq

    def backward(self, loss: Tensor) -> None:
        self.gradients()  # for sparse and in-place additions to land in
        factor = self.distributed.size if self.distributed.shards else 1  # FSDP takes the processes' mean.
        (loss * (factor * self.loss_scale.factor if self.loss_scale else factor)).backward()

    def scale(self) -> None:
        """Undo `unscale`, so that further backward passes can add to the gradients."""
        if self.loss_scale:
            for gradient in self.gradients().values():
                gradient.mul_(self.loss_scale.factor)

    def unscale(self) -> bool:
        """After an update's last backward pass. Returns False if fp16 overflowed, and the passes must be repeated.

        Skipping the update instead, as is usual, would throw away a whole rollout.
        """
        if not self.loss_scale:
            return True
        gradients = self.gradients().values()
        is_finite = bool(full_tensor(nn.utils.get_total_norm(gradients)).isfinite())
        if not all(self.distributed.gather(is_finite)) and self.loss_scale.lower():
            self.discard_gradients()
            return False
        for gradient in gradients:
            gradient.div_(self.loss_scale.factor)
        self.loss_scale.count_step()
        return True

    def discard_gradients(self) -> None:
        """A process on its own frees them, which makes room for the next rollout."""
        self.adamw.zero_grad(set_to_none=self.distributed.size == 1)

    def gradients(self) -> dict[str, Tensor]:
        """Every weight's gradient. Missing ones are set to zero, so Adam still steps when all rows were skipped."""
        gradients = {}
        for name, weight in self.weights.items():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients[name] = weight.grad
        return gradients

    def step(self, lr: float) -> float:
        """Update the weights, unless the gradient is not finite. Returns its norm before clipping."""
        if self.distributed.size > 1 and not self.distributed.shards:
            self.distributed.all_reduce(self._flat_gradient)
        total = nn.utils.get_total_norm(self.gradients().values())
        norm = float(full_tensor(total))
        if self.guard.allows(norm):
            if norm > self.max_grad_norm:
                nn.utils.clip_grads_with_norm_(self.weights.values(), self.max_grad_norm, total)
            self.adamw.param_groups[0]["lr"] = lr
            self.adamw.step()
            drop_rounded_copies(self.weights.values())
        self.discard_gradients()
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Whole tensors, so that it loads on any number of processes, sharded or not. Only the main one has them."""

        def on_main(tensor: Tensor) -> Tensor | None:
            whole = full_tensor(tensor.detach())
            return whole.cpu() if self.distributed.is_main else None

        moments = {
            index: {name: on_main(value) for name, value in state.items()}
            for index, state in self.adamw.state_dict()["state"].items()
        }
        weights = {name: on_main(weight) for name, weight in self.weights.items()}
        state = {"weights": weights, "optimizer": {"state": moments}, "bad_steps": self.guard.skips_in_a_row}
        return state | ({"loss_scale": asdict(self.loss_scale)} if self.loss_scale else {})

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adamw.state.clear()
        for index, (name, weight) in enumerate(self.weights.items()):
            weight.copy_(laid_out_like(weight, state["weights"][name]))
            for kind, value in state["optimizer"]["state"].get(index, {}).items():
                is_count = kind == "step"
                self.adamw.state[weight][kind] = (
                    value.to(weight.device, copy=True) if is_count else laid_out_like(weight, value)
                )
        self.guard.skips_in_a_row = state["bad_steps"]
        if self.loss_scale:
            self.loss_scale = LossScale(**state["loss_scale"])
