"""Devices, processes and the optimiser. The only file that knows Accelerate."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import psutil
import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object
from torch import Tensor, nn

from classic.runtime.allocator import keep_freed_memory
from classic.runtime.errors import Diverged, UserError
from classic.runtime.ranks import Ranks
from classic.runtime.terminal import say
from rlhf.config import ModelConfig, TrainConfig
from rlhf.model.hardware import choose_dtype

T = TypeVar("T")

_UNSUPPORTED = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
_MAX_BAD_STEPS = 3
_BUCKET_BYTES = 2**26


class Cluster(Ranks):
    """The processes that Accelerate started, each with a whole copy of the model."""

    def __init__(self, config: ModelConfig) -> None:
        self.accelerator = Accelerator()
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        self.device: torch.device = self.accelerator.device
        launched_in_bf16 = config.dtype == "auto" and self.accelerator.mixed_precision == "bf16"
        self.dtype = choose_dtype("bfloat16" if launched_in_bf16 else config.dtype, self.device)

        if self.accelerator.distributed_type in _UNSUPPORTED or os.getenv("ACCELERATE_USE_FSDP") == "true":
            raise UserError("Sharded training is not supported. Launch with plain data parallelism.")
        if int(os.environ.get("WORLD_SIZE", self.size)) != self.size:
            raise UserError(
                f"{os.environ['WORLD_SIZE']} processes were started, but they are not connected. "
                "On CPUs, set ACCELERATE_USE_CPU=true."
            )
        if threads := config.threads or self._threads_withheld():
            torch.set_num_threads(threads)
        if self.device.type == "cpu":
            keep_freed_memory()

    def _threads_withheld(self) -> int:
        """`accelerate launch` leaves a CPU run one thread, unless told otherwise. Take this process's share."""
        launched = "ACCELERATE_MIXED_PRECISION" in os.environ
        if self.device.type != "cpu" or not launched or torch.get_num_threads() > 1:
            return 0
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        return cores // int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    def gather(self, value: T) -> list[T]:
        return gather_object([value])

    def interleave(self, values: list[T]) -> list[T]:
        """Undo `items[rank::size]`: every process's results, in the order of the items."""
        shares = self.gather(values)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size == 1:
            return
        buckets: list[list[Tensor]] = [[]]
        for tensor in tensors:
            if sum(each.nbytes for each in buckets[-1]) > _BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(tensor)
        for bucket in buckets:
            totals = self.accelerator.reduce(torch.cat([each.flatten() for each in bucket]), "sum")
            for tensor, total in zip(bucket, totals.split([each.numel() for each in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))


class Learner:
    """Turns the gradients that micro-batches have piled up, on any number of processes, into one step.

    Losses are weighted over the whole step beforehand, so gradients are summed, never averaged. They are
    exchanged here and not during the backward pass, so a process may run any number of them, or none.
    """

    def __init__(self, modules: Iterable[nn.Module], config: TrainConfig, cluster: Cluster) -> None:
        self.cluster, self.max_grad_norm = cluster, config.max_grad_norm
        trainable = nn.ModuleList(modules).named_parameters()
        self.weights = {name: weight for name, weight in trainable if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), eps=config.adam_eps, weight_decay=config.weight_decay, fused=True
        )
        # Never None: skipped work has a gradient of zero, and Adam's moments move on as they would have.
        self.gradients = [torch.zeros_like(weight) for weight in self.weights.values()]
        for weight, gradient in zip(self.weights.values(), self.gradients, strict=True):
            weight.grad = gradient
        self.bad_steps = 0

    def step(self, lr: float) -> float:
        """Update the weights, unless the gradient is not finite. Returns its norm before clipping."""
        self.cluster.add_up(self.gradients)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self.max_grad_norm)
        if norm.isfinite():
            self.bad_steps = 0
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        else:
            self.bad_steps += 1
            say("The gradient is not finite, so this update is skipped.")
        self.optimizer.zero_grad(set_to_none=False)
        if self.bad_steps == _MAX_BAD_STEPS:
            raise Diverged(f"{_MAX_BAD_STEPS} gradients in a row were not finite. Lower --lr.")
        return float(norm)

    def state_dict(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        return {"weights": weights, "optimizer": self.optimizer.state_dict(), "bad_steps": self.bad_steps}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.bad_steps = state["bad_steps"]
