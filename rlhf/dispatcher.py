"""Run a step's work: shared among the processes by tokens, in micro-batches that fit in memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from classic.runtime.terminal import say
from rlhf.cluster import Cluster
from rlhf.group import Unit
from rlhf.learner import Learner
from rlhf.model.batching import MicroBatcher, share_of
from rlhf.model.hardware import tokens_that_fit
from rlhf.model.memory import within_memory
from rlhf.model.network import Network

Measures = dict[str, Tensor]
Work = Callable[[slice], Measures]
"""Measures a run of the units. Where gradients are on, `loss` holds terms that are weighted for the whole step."""

_ADVICE = "Shorten the longest sequences (--max-length, --max-new-tokens), use LoRA, or shard the model with --fsdp."
_ADVICE_IF_SHARDED = (
    "Sharded processes cannot try again on their own. Lower --micro-batch-tokens or add "
    "--activation-checkpointing, and continue with --resume."
)


def added(first: Measures, second: Measures) -> Measures:
    return first | second | {name: first[name] + second[name] for name in first.keys() & second.keys()}


@dataclass
class Dispatcher:
    cluster: Cluster
    networks: list[Network]
    """All that a micro-batch goes through, one after the other."""
    learner: Learner
    batcher: MicroBatcher
    free_memory: Callable[[], bool] = bool
    """Frees what is only kept for speed, and returns whether there was any."""

    def run(self, units: Sequence[Unit], *works: Work) -> Measures:
        """All the units' measures, joined in order, on every process's CPU. The loss's gradient goes to the learner.

        Several works take turns on each micro-batch, so that only one holds activations. Their losses add up.
        """
        share = share_of(units, self.cluster.rank, self.cluster.size)
        longest = max((sum(map(len, unit)) for unit in units[share]), default=0)
        if torch.is_grad_enabled() and longest > tokens_that_fit(self.networks) and self._start_recomputing():
            say("The longest sequences would not fit in memory, so activation checkpointing is on.")

        def attempt() -> list[Measures]:
            batches = self.batcher.split(units[share], self.networks)
            done = [self._one(works, slice(share.start + each.start, share.start + each.stop)) for each in batches]
            if self.cluster.shards and units:
                # Shards are exchanged in every pass, so a process with fewer of them makes some that count for nothing.
                shortest = min(range(len(units)), key=lambda index: sum(map(len, units[index])))
                for _ in range(passes - len(batches)):
                    self._one(works, slice(shortest, shortest + 1), weight=0)
            return done

        if self.cluster.shards:
            passes = max(self.cluster.gather(len(self.batcher.split(units[share], self.networks))))
        advice = _ADVICE_IF_SHARDED if self.cluster.shards else _ADVICE
        mine = within_memory(attempt, self._economise, advice)
        while torch.is_grad_enabled() and not self.learner.unscale():
            mine = within_memory(attempt, self._economise, advice)
        joined = {name: torch.cat([each[name] for each in mine]).cpu().numpy() for name in (mine[0] if mine else ())}
        shares = [each for each in self.cluster.gather(joined) if each]
        measures: Measures = defaultdict(lambda: torch.zeros(0))
        for name in shares[0] if shares else ():
            measures[name] = torch.cat([torch.from_numpy(each[name]) for each in shares])
        return measures

    def _one(self, works: Sequence[Work], batch: slice, weight: int = 1) -> Measures:
        done: Measures = {}
        for work in works:
            measures = work(batch)
            if torch.is_grad_enabled():
                self.learner.backward(weight * measures["loss"].sum())
            done = added(done, {name: values.detach() for name, values in measures.items()})
        return done

    def _economise(self) -> str | None:
        if self.cluster.shards:
            return None
        if torch.is_grad_enabled():
            self.learner.discard_gradients()  # the failed pass may have added some of its own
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
