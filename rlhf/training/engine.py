"""The engine runs a loss over a batch and steps the optimiser. It owns processes, micro-batches and memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from classic.runtime.logging.terminal import say
from rlhf.distributed.processes import Distributed
from rlhf.model.batching import MicroBatcher, share_of, tokens_in
from rlhf.model.hardware import tokens_that_fit
from rlhf.model.memory import within_memory
from rlhf.model.network import Network
from rlhf.training.batch import Batch
from rlhf.training.optimizer import Optimizer

Outputs = dict[str, Tensor]
Loss = tuple[Tensor, Outputs]
"""A micro-batch's loss terms, already weighted for the whole batch, and any other tensors to bring back."""

_Call = tuple[Batch, Sequence[Callable[[Batch], Loss]]]
_LOSS = "the loss"
_ADVICE = "Shorten the longest sequences (--max-length, --max-new-tokens), use LoRA, or shard the model with --fsdp."
_ADVICE_IF_SHARDED = (
    "Sharded processes cannot try again on their own. Lower --micro-batch-tokens or add "
    "--activation-checkpointing, and continue with --resume."
)


@dataclass
class Engine:
    """Each process is given the whole batch, computes its share of it, and gets all of the outputs back on its CPU."""

    distributed: Distributed
    """The processes that share the work."""
    networks: list[Network]
    """The networks that process each micro-batch in turn, such as the policy and a separate critic."""
    optimizer: Optimizer
    """AdamW, with gradient clipping and the reduction over processes."""
    batcher: MicroBatcher
    """Chooses the size of micro-batches."""
    learning_rate: Callable[[], float]
    """Gives the learning rate for the current step."""
    free_memory: Callable[[], bool] = bool
    """Called after an out-of-memory error. It frees the sampler's caches, and returns whether it freed anything."""

    def __post_init__(self) -> None:
        # The calls since the last step. They are repeated if an overflow or a lack of memory costs their gradients.
        self._accumulated: list[_Call] = []
        self._has_lost_gradients = False

    def forward_backward(self, batch: Batch, *loss_functions: Callable[[Batch], Loss]) -> tuple[float, Outputs]:
        """Add the gradient of the sum of the loss terms to the weights' gradients. Returns that sum and the outputs.

        Several functions take turns on each micro-batch, so that only one holds activations. Their losses add up.
        """
        call = batch, loss_functions
        outputs = self._gathered(self._backward(call) if torch.is_grad_enabled() else self._within_memory(call))
        return outputs.pop(_LOSS, torch.zeros(0)).sum().item(), outputs

    def step(self) -> float:
        """Clip the gradient, update the weights and clear the gradient. Returns its norm before clipping."""
        self._accumulated.clear()
        return self.optimizer.step(self.learning_rate())

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss_function: Callable[[Batch], Loss]) -> tuple[float, Outputs]:
        """As `forward_backward`, without gradients."""
        return self.forward_backward(batch, loss_function)

    def forward(self, batch: Batch, function: Callable[[Batch], Tensor]) -> Tensor:
        """A function's results for all the micro-batches, joined in order, without gradients."""
        _, outputs = self.evaluate(batch, lambda micro_batch: (torch.zeros(0), {"result": function(micro_batch)}))
        return outputs["result"]

    def _backward(self, call: _Call) -> list[Outputs]:
        if self._accumulated:
            self.optimizer.scale()
        done = self._within_memory(call)
        while not self.optimizer.unscale():
            self._has_lost_gradients = True
            done = self._within_memory(call)
        self._accumulated.append(call)
        return done

    def _within_memory(self, call: _Call) -> list[Outputs]:
        def attempt() -> list[Outputs]:
            if self._has_lost_gradients and torch.is_grad_enabled():
                for earlier in self._accumulated:
                    self._run_share(*earlier)
                self._has_lost_gradients = False
            return self._run_share(*call)

        return within_memory(attempt, self._economise, _ADVICE_IF_SHARDED if self.distributed.shards else _ADVICE)

    def _run_share(self, batch: Batch, functions: Sequence[Callable[[Batch], Loss]]) -> list[Outputs]:
        rows, device = batch.rows, self.networks[0].device
        share = share_of(rows, self.distributed.rank, self.distributed.size)
        longest = max((tokens_in(row, packed=self.networks[0].packed) for row in rows[share]), default=0)
        if torch.is_grad_enabled() and longest > tokens_that_fit(self.networks) and self._start_recomputing():
            say("The longest sequences would not fit in memory, so activation checkpointing is on.")
        slices = self.batcher.split(rows[share], self.networks)
        passes = max(self.distributed.gather(len(slices))) if self.distributed.shards else 0
        parts = (slice(share.start + each.start, share.start + each.stop) for each in slices)
        done = [self._run_micro_batch(batch.select(part, device), functions) for part in parts]
        # Every pass exchanges shards, so a process with fewer micro-batches adds some with a weight of 0.
        for _ in range(passes - len(slices)):
            shortest = min(range(len(rows)), key=lambda index: sum(map(len, rows[index])))
            self._run_micro_batch(batch.select(slice(shortest, shortest + 1), device), functions, weight=0)
        return done

    def _run_micro_batch(self, batch: Batch, functions: Sequence[Callable[[Batch], Loss]], weight: int = 1) -> Outputs:
        done: Outputs = {}
        for function in functions:
            loss, outputs = function(batch)
            if torch.is_grad_enabled():
                self.optimizer.backward(weight * loss.sum())
            total = torch.cat([done[_LOSS], loss.reshape(-1)]) if _LOSS in done else loss.reshape(-1)
            done |= {name: tensor.detach() for name, tensor in (outputs | {_LOSS: total}).items()}
        return done

    def _gathered(self, mine: list[Outputs]) -> Outputs:
        joined = {name: torch.cat([each[name] for each in mine]).cpu().numpy() for name in (mine[0] if mine else ())}
        shares = [each for each in self.distributed.gather(joined) if each]
        outputs: Outputs = defaultdict(lambda: torch.zeros(0))  # An empty batch has every output, with no elements.
        for name in shares[0] if shares else ():
            outputs[name] = torch.cat([torch.from_numpy(each[name]) for each in shares])
        return outputs

    def _economise(self) -> str | None:
        if self.distributed.shards:
            return None
        if torch.is_grad_enabled():
            self.optimizer.discard_gradients()  # The failed pass may have added some of its own.
            self._has_lost_gradients = True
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
