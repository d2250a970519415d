"""The processes of a run and their devices, as Accelerate sets them up."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property

import psutil
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from classic.runtime.errors import RunStopped, UserError
from classic.runtime.kernels.private import release_process_groups
from classic.runtime.system.allocator import keep_freed_memory
from classic.runtime.system.ranks import Ranks
from rlhf.config import ModelConfig
from rlhf.distributed.devices import choose_device, choose_dtype

# A process with short replies waits for one with long ones, or with a slow reward function.
_LONGEST_WAIT = timedelta(hours=1)


class Distributed(Ranks):
    def __init__(self, config: ModelConfig) -> None:
        if any(parse_flag_from_env(f"ACCELERATE_USE_{name}") for name in ("DEEPSPEED", "MEGATRON_LM")):
            raise UserError("DeepSpeed and Megatron are not supported. To shard the model, add --fsdp.")
        device = choose_device(config)
        # Told nothing, Accelerate would leave processes on a machine without a GPU unconnected.
        state = PartialState(cpu=device == "cpu", timeout=_LONGEST_WAIT)
        self.rank, self.size = state.process_index, state.num_processes
        # Accelerate keeps the device of the first call in a process, and a later one may ask for another.
        self.device: torch.device = state.device if state.device.type == device else torch.device(device)
        self.dtype = choose_dtype(config, self.device)
        launched_in = os.environ.get("ACCELERATE_MIXED_PRECISION")  # set by `accelerate launch` alone
        self.shards = getattr(config, "fsdp", False) or parse_flag_from_env("ACCELERATE_USE_FSDP")

        if int(os.environ.get("WORLD_SIZE", self.size)) != self.size:
            raise UserError(
                f"{os.environ['WORLD_SIZE']} processes were started, but they are not connected. "
                "Start them with torchrun, and to use CPUs beside a GPU, add --device cpu."
            )
        if launched_in and "MASTER_ADDR" in os.environ and "WORLD_SIZE" not in os.environ and self.size == 1:
            raise UserError(
                "`accelerate launch` was asked for several processes, but started one. "
                "Add --multi_gpu, which works on CPUs too, or use torchrun."
            )
        if self.device.type == "cpu":
            keep_freed_memory()
        elif native := getattr(torch.backends, "python_native", None):
            # From 2.13, torch sends some plain matmuls to Triton, which fails without gcc and Python's headers.
            native.triton.enabled = False
        if threads := config.threads or (launched_in and self._threads_withheld()):
            torch.set_num_threads(threads)

    def _threads_withheld(self) -> int:
        """`accelerate launch` leaves a CPU run one thread, unless told otherwise. Take this process's share."""
        if self.device.type != "cpu" or torch.get_num_threads() > 1:
            return 0
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        return cores // int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    @cached_property
    def mesh(self) -> DeviceMesh:
        mesh = init_device_mesh(self.device.type, (self.size,))
        atexit.register(release_process_groups, mesh)
        return mesh

    def gather[T](self, value: T) -> list[T]:
        return gather_object([value])

    def interleave[T](self, values: list[T]) -> list[T]:
        """Undo `items[rank::size]`: every process's results, in the order of the items."""
        shares = self.gather(values)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace a tensor by its sum over the processes."""
        if self.size > 1:
            dist.all_reduce(tensor)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Work that every process does. If one of them dies, the others stop with a message."""
        atexit.unregister(_disconnect)
        try:
            yield
        except RuntimeError as error:
            if self.size > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise RunStopped(
                    f"Process {self.rank} lost the others: one of them has died or cannot be reached, and its own "
                    "output says why. Continue from the last checkpoint with --resume."
                ) from error
            raise
        atexit.register(_disconnect)  # only after success, since it would wait for a process that has died


def _disconnect() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
