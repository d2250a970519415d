"""The rollout engine: prefill each prompt once, then decode, with finished rows given to waiting ones."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from classic.runtime.errors import Diverged
from rlhf.group import Continuation
from rlhf.model.batching import micro_batches
from rlhf.model.hardware import kv_budget, micro_batch_budget
from rlhf.model.layers import frozen
from rlhf.model.network import Network
from rlhf.rollout.graphs import BURST, CudaRecorder, Record, Replayer
from rlhf.rollout.sampling import Completion, Request, sample
from rlhf.rollout.scheduler import Scheduler, Stream
from rlhf.rollout.step import Stepper
from rlhf.rollout.stock import generate_stock
from rlhf.rollout.store import KVStore, Prefill, Span


def most_rows(network: Network) -> int:
    """Past this many at a time, decoding gets no faster."""
    return 1024 if network.device.type == "cuda" else 128


def generate(
    network: Network,
    requests: Sequence[Request],
    group_size: int,
    temperature: float,
    stops: Collection[int],
    max_rows: int | None = None,
    *,
    record: Record | None = None,
    watch: Callable[[list[list[Completion]]], None] = lambda groups: None,
) -> list[list[Completion]]:
    """`group_size` completions for each request, with at most `max_rows` being decoded at a time.

    Steps are replayed from what `record` makes of them, which on a GPU is CUDA graphs unless it is given.
    On the fast path, `watch` is shown the completions as they grow.
    """
    if not requests:
        return []
    max_rows = max_rows or most_rows(network)
    with frozen(network.model, network.dtype), torch.inference_mode(), network.autocast():
        if network.packed:
            store = size_store(network, requests, group_size, max_rows)
            scheduler = Scheduler(requests, group_size, stops, store.rows, store.slots)
            record = record or (CudaRecorder() if network.device.type == "cuda" else None)
            stepper = Stepper(network, store, group_size, temperature, BURST if record else 1)
            step = Replayer(stepper, record).step if record else stepper.step
            groups = _Runner(network, store, scheduler, stepper, step).run(watch)
        else:
            groups = generate_stock(network, requests, group_size, temperature, stops, max_rows)
    if not all(math.isfinite(sum(each.logprobs)) for group in groups for each in group):
        raise Diverged("The model's logits are not finite. If it has been trained, lower --lr.")
    return groups


def size_store(network: Network, requests: Sequence[Request], group_size: int, max_rows: int) -> KVStore:
    """The most rows that fit the budget."""
    prompt_length = max(len(request.prompt) for request in requests)
    new_tokens = max(request.max_new_tokens for request in requests)
    if network.device.type == "cuda":  # cuBLAS keeps its fastest kernels for aligned sizes
        prompt_length, new_tokens = (length + -length % 16 for length in (prompt_length, new_tokens))
    # A group's last straggler holds its prompt's slot, so there are half as many slots again as groups.
    slots_per_row = 1.5 / group_size
    row_bytes = network.kv_bytes_per_token * (new_tokens + slots_per_row * prompt_length)
    rows = max(1, min(max_rows, len(requests) * group_size, int(kv_budget(network) / row_bytes)))
    return KVStore(min(len(requests), math.ceil(rows * slots_per_row)), prompt_length, rows, new_tokens)


@dataclass
class _Runner:
    """Runs the model on what the scheduler chooses."""

    network: Network
    store: KVStore
    scheduler: Scheduler
    stepper: Stepper
    step: Callable[[Span], None]

    def run(self, watch: Callable[[list[list[Completion]]], None]) -> list[list[Completion]]:
        budget = micro_batch_budget([self.network], self.store.prompt_length)
        while self.scheduler.has_work:
            admitted = self.scheduler.admit()
            prompts = [[Continuation.after(group[0].request.prompt)] for group in admitted]
            for batch in micro_batches(prompts, budget, packed=True):
                self.prefill(admitted[batch])
            self.refill()
            if self.scheduler.running:
                self.decode(self.scheduler.running)
                self.refill()
            watch(self.scheduler.groups)
        return self.scheduler.groups

    def prefill(self, groups: list[list[Stream]]) -> None:
        prompts = self.network.pack([group[0].request.prompt for group in groups])
        layout = Prefill(self.store, prompts, [group[0].slot for group in groups])
        hidden = self.network.run(prompts.tokens, prompts.positions, layout)
        last_places = torch.stack([path[-1] for path in prompts.paths])
        # A whole group draws its first tokens from one hidden state.
        uniforms = torch.tensor([[stream.uniforms[0] for stream in group] for group in groups], device=hidden.device)
        drawn = sample(self.network.head.logits(hidden[last_places]), uniforms, self.stepper.temperature)
        streams = [stream for group in groups for stream in group]
        self.scheduler.record(streams, *(each.reshape(-1, 1).tolist() for each in drawn))

    def decode(self, streams: list[Stream]) -> None:
        span, steps = self.stepper.load(streams)
        for _ in range(steps):
            self.step(span)
        self.scheduler.record(streams, *self.stepper.results(len(streams), steps))

    def refill(self) -> None:
        if moves := self.scheduler.refill():
            sources, targets = torch.tensor(moves, device=self.network.device).T
            length = max(len(self.scheduler.running[row].completion.tokens) for _, row in moves)
            self.store.move_rows(sources, targets, length)
