"""FSDP2: each process keeps a slice of every weight, and blocks are put together only while they run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from classic.runtime.errors import UserError
from rlhf.model.kernels.layers import base_of, blocks_of, linear_layers
from rlhf.model.kernels.precision import drop_rounded_copies, rounded
from rlhf.model.network import Network


def full_tensor(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every process must ask."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def laid_out_like(weight: Tensor, whole: Tensor) -> Tensor:
    """A copy of as much of `whole` as this process holds of `weight`."""
    whole = whole.to(weight.device, copy=True)
    if not isinstance(weight, DTensor):
        return whole
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).clone()


def shard_head(head: nn.Module, mesh: DeviceMesh) -> None:
    fully_shard(head, mesh=mesh, reshard_after_forward=True)


@dataclass(kw_only=True)
class ShardedNetwork(Network):
    """Every process must make the same forward and backward calls on it, in the same order."""

    unsharded: Network
    """The model as it was before sharding. It holds weights only for a rollout, and for the export."""
    slices: list[Tensor]

    @classmethod
    def of(cls, network: Network, mesh: DeviceMesh) -> "ShardedNetwork":
        shared = [network.model.config, *network.model.parameters()]
        model = copy.deepcopy(network.model, {id(each): each for each in shared})  # the layers alone
        for block in blocks_of(model):
            fully_shard(block, mesh=mesh)
        # The output layer's weight is read after the forward pass, so the root's weights stay whole.
        fully_shard(model, mesh=mesh, reshard_after_forward=False)
        model.run_trunk = model.base_model.__call__
        register_fsdp_forward_method(model, "run_trunk")

        slices = list(model.parameters())
        if not all(isinstance(each, DTensor) for each in slices):
            raise UserError(f"FSDP did not shard {type(model).__name__}. Run without it.")
        _empty(network)
        alike = {name: getattr(network, name) for name in ("dtype", "packed", "attention_shapes", "attends_in_blocks")}
        return cls(model, **alike, shards=mesh.size(), unsharded=network, slices=slices)

    def trunk(self, **inputs: Any) -> Any:
        self.model.reshard()  # or a pass without gradients would leave the root's weights as they were then
        return self.model.run_trunk(**inputs)

    def whole_model(self, **inputs: Any) -> Any:
        self.model.reshard()
        return self.model(**inputs)

    @contextmanager
    def for_rollout(self) -> Iterator[Network]:
        """A whole copy, so that each process can decode at its own pace."""
        bases = (base_of(layer) for layer in linear_layers(self.unsharded.model.base_model))
        narrowed = {base.weight for base in bases}
        for weight, whole in self._wholes():
            weight.data = rounded(whole, self.dtype) if weight in narrowed else whole
        try:
            yield self.unsharded
        finally:
            _empty(self.unsharded)

    def for_export(self) -> Network:
        is_main = torch.distributed.get_rank() == 0
        for weight, whole in self._wholes():
            if is_main:
                weight.data = whole.cpu()
        return self.unsharded

    def _wholes(self) -> Iterator[tuple[Tensor, Tensor]]:
        for weight, part in zip(self.unsharded.model.parameters(), self.slices, strict=True):
            yield weight, full_tensor(part.detach())


def _empty(network: Network) -> None:
    drop_rounded_copies(network.model.parameters())
    for weight in network.model.parameters():
        weight.data = weight.new_empty(0)
