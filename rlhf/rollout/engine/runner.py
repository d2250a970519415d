"""Runs the model on what the scheduler chooses: prompts, the tokens between two turns, and decode steps."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlhf.model.attention.packing import pack
from rlhf.model.batching import micro_batches
from rlhf.model.hardware import kv_budget, micro_batch_budget
from rlhf.model.network import Network
from rlhf.rollout.engine.extend import Extend
from rlhf.rollout.engine.scheduler import Scheduler, Stream
from rlhf.rollout.engine.step import Stepper
from rlhf.rollout.engine.store import Bucket, KVStore, Prefill, bytes_per_token
from rlhf.rollout.sampling import Request, sample
from rlhf.types import Completion, Continuation


@dataclass
class Decoder:
    """A store, with the decode step over it."""

    shape: tuple[float, ...]
    store: KVStore
    stepper: Stepper
    step: Callable[[Bucket], None]


@dataclass
class Runner:
    network: Network
    scheduler: Scheduler
    decoder: Decoder
    decoder_for: Callable[[KVStore, int, float], Decoder]
    handed_out: dict[int, Stream] = field(default_factory=dict)
    """The paused streams that the caller has been told of, by the id of their completion."""
    extended: list[tuple[Stream, int]] = field(default_factory=list)
    """Those that have been given their next prompt, each with the number of tokens that its row holds."""

    def __post_init__(self) -> None:
        self.prefill_budget = micro_batch_budget([self.network], self.store.prompt_length)

    @property
    def store(self) -> KVStore:
        return self.decoder.store

    def fits(self, request: Request) -> bool:
        return len(request.prompt) <= self.store.prompt_length and request.max_new_tokens <= self.store.new_tokens

    def extend(self, earlier: Completion, request: Request, completion: Completion) -> None:
        stream = self.handed_out.pop(id(earlier))
        self.extended.append((stream, stream.own_length))
        stream.request, stream.completion, stream.uniforms = request, completion, request.uniforms(1)[0]

    def run_once(self) -> list[Completion]:
        """Returns the completions whose streams have paused since the last call."""
        if self.extended:
            self.prefill_extended()
        if self.scheduler.paused:
            self.refill()
        admitted = self.scheduler.admit()
        prompts = [[Continuation.after(group[0].request.prompt)] for group in admitted]
        for batch in micro_batches(prompts, self.prefill_budget, packed=True):
            self.prefill(admitted[batch])
        self.refill()
        if self.scheduler.running:
            self.decode()
            self.refill()
        ended = [stream for stream in self.scheduler.paused if id(stream.completion) not in self.handed_out]
        self.handed_out |= {id(stream.completion): stream for stream in ended}
        return [stream.completion for stream in ended]

    def prefill(self, groups: list[list[Stream]]) -> None:
        prompts = pack([group[0].request.prompt for group in groups], self.network.device)
        layout = Prefill(self.store, prompts, [group[0].slot for group in groups])
        hidden = self.network.run(prompts.tokens, prompts.positions, layout)
        self.draw_first_tokens(groups, hidden[torch.stack([path[-1] for path in prompts.paths])])

    def prefill_extended(self) -> None:
        extended, self.extended = sorted(self.extended, key=lambda each: each[0].request.prompt), []
        self.make_room(max(each.own_length + 1 + each.request.max_new_tokens for each, _ in extended))
        added = [[Continuation([], each.request.prompt[each.prompt_length + stored :])] for each, stored in extended]
        for batch in micro_batches(added, self.prefill_budget, packed=True):
            streams, stored = zip(*extended[batch], strict=True)
            layout = Extend(self.store, streams, stored, self.network.device)
            hidden = self.network.run(layout.tokens, layout.positions, layout)
            self.draw_first_tokens([[stream] for stream in streams], hidden[layout.last_queries])

    def make_room(self, row_length: int) -> None:
        """Past the memory budget this fails, and the rollout starts again with fewer rows."""
        store, stepper, network = self.store, self.decoder.stepper, self.network
        if row_length <= store.new_tokens:
            return
        row_length = max(row_length, min(store.new_tokens * 3 // 2, network.context_length))
        row_length += -row_length % 16
        token_bytes = bytes_per_token(network.attention_shapes, network.dtype, network.device)
        needed = token_bytes * (store.rows * row_length + store.slots * store.prompt_length)
        if store.rows > 1 and needed > kv_budget(network):
            raise MemoryError("The episodes have outgrown the KV cache.")
        self.decoder = self.decoder_for(store.grown(row_length), stepper.group_size, stepper.temperature)

    def draw_first_tokens(self, groups: list[list[Stream]], hidden: Tensor) -> None:
        """A whole group draws from one hidden state."""
        uniforms = torch.tensor([[stream.uniforms[0] for stream in group] for group in groups], device=hidden.device)
        drawn = sample(self.network.head.logits(hidden), uniforms, self.decoder.stepper.temperature)
        streams = [stream for group in groups for stream in group]
        self.scheduler.record(streams, *(each.reshape(-1, 1).tolist() for each in drawn))

    def decode(self) -> None:
        streams, stepper = self.scheduler.running, self.decoder.stepper
        bucket, steps = stepper.load(streams, self.scheduler.paused)
        for _ in range(steps):
            self.decoder.step(bucket)
        self.scheduler.record(streams, *stepper.results(len(streams), steps))

    def refill(self) -> None:
        if moves := self.scheduler.refill():
            sources, targets = torch.tensor([(row, each.row) for row, each in moves], device=self.network.device).T
            self.store.move_rows(sources, targets, max(stream.own_length for _, stream in moves))
