"""Run a step's work: shared among the processes by tokens, in micro-batches that fit in memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from classic.runtime.logging.terminal import say
from rlhf.distributed.processes import Distributed
from rlhf.model.batching import MicroBatcher, share_of
from rlhf.model.hardware import tokens_that_fit
from rlhf.model.memory import within_memory
from rlhf.model.network import Network
from rlhf.training.optimizer import Optimizer
from rlhf.types import Unit

Outputs = dict[str, Tensor]
Work = Callable[[slice], Outputs]
"""Outputs a run of the units. Where gradients are on, `loss` holds terms that are weighted for the whole step."""

_ADVICE = "Shorten the longest sequences (--max-length, --max-new-tokens), use LoRA, or shard the model with --fsdp."
_ADVICE_IF_SHARDED = (
    "Sharded processes cannot try again on their own. Lower --micro-batch-tokens or add "
    "--activation-checkpointing, and continue with --resume."
)


def added(first: Outputs, second: Outputs) -> Outputs:
    return first | second | {name: first[name] + second[name] for name in first.keys() & second.keys()}


@dataclass
class Engine:
    distributed: Distributed
    networks: list[Network]
    """All that a micro-batch goes through, one after the other."""
    optimizer: Optimizer
    batcher: MicroBatcher
    free_memory: Callable[[], bool] = bool
    """Frees what is only kept for speed, and returns whether there was any."""

    def run(self, units: Sequence[Unit], *works: Work) -> Outputs:
        """All the units' measures, joined in order, on every process's CPU. The loss's gradient goes to the optimizer.

        Several works take turns on each micro-batch, so that only one holds activations. Their losses add up.
        """
        share = share_of(units, self.distributed.rank, self.distributed.size)
        longest = max((sum(map(len, unit)) for unit in units[share]), default=0)
        if torch.is_grad_enabled() and longest > tokens_that_fit(self.networks) and self._start_recomputing():
            say("The longest sequences would not fit in memory, so activation checkpointing is on.")

        def attempt() -> list[Outputs]:
            batches = self.batcher.split(units[share], self.networks)
            done = [self._one(works, slice(share.start + each.start, share.start + each.stop)) for each in batches]
            if self.distributed.shards and units:
                # Shards are exchanged in every pass, so a process with fewer of them makes some that count for nothing.
                shortest = min(range(len(units)), key=lambda index: sum(map(len, units[index])))
                for _ in range(passes - len(batches)):
                    self._one(works, slice(shortest, shortest + 1), weight=0)
            return done

        if self.distributed.shards:
            passes = max(self.distributed.gather(len(self.batcher.split(units[share], self.networks))))
        advice = _ADVICE_IF_SHARDED if self.distributed.shards else _ADVICE
        mine = within_memory(attempt, self._economise, advice)
        while torch.is_grad_enabled() and not self.optimizer.unscale():
            mine = within_memory(attempt, self._economise, advice)
        joined = {name: torch.cat([each[name] for each in mine]).cpu().numpy() for name in (mine[0] if mine else ())}
        shares = [each for each in self.distributed.gather(joined) if each]
        measures: Outputs = defaultdict(lambda: torch.zeros(0))
        for name in shares[0] if shares else ():
            measures[name] = torch.cat([torch.from_numpy(each[name]) for each in shares])
        return measures

    def _one(self, works: Sequence[Work], batch: slice, weight: int = 1) -> Outputs:
        done: Outputs = {}
        for work in works:
            measures = work(batch)
            if torch.is_grad_enabled():
                self.optimizer.backward(weight * measures["loss"].sum())
            done = added(done, {name: values.detach() for name, values in measures.items()})
        return done

    def _economise(self) -> str | None:
        if self.distributed.shards:
            return None
        if torch.is_grad_enabled():
            self.optimizer.discard_gradients()  # the failed pass may have added some of its own
        if self.free_memory():
            return "the sampler's memory freed after each rollout"
        if change := self.batcher.shrink():
            return change
        return "activation checkpointing" if torch.is_grad_enabled() and self._start_recomputing() else None

    def _start_recomputing(self) -> bool:
        """Returns whether that is a change."""
        waiting = [network for network in self.networks if not network.recomputes]
        for network in waiting:
            network.recompute_activations()
        return bool(waiting)
