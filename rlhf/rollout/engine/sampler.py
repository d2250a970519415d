"""The rollout engine: prefill each prompt once, then decode, with finished rows given to waiting ones."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from classic.runtime.errors import Diverged
from rlhf.model.attention.packing import pack
from rlhf.model.batching import micro_batches
from rlhf.model.hardware import has_room_for_a_copy, kv_budget, micro_batch_budget
from rlhf.model.network import Network
from rlhf.rollout.engine.graphs import BURST, CudaRecorder, Record, Replayer
from rlhf.rollout.engine.scheduler import Scheduler, Stream
from rlhf.rollout.engine.step import Stepper
from rlhf.rollout.engine.stock import generate_stock, ignores_padding
from rlhf.rollout.engine.store import Bucket, KVStore, Prefill, bytes_per_token
from rlhf.rollout.engine.weights import SamplingWeights
from rlhf.rollout.sampling import Completion, Request, sample
from rlhf.types import Continuation


def most_rows(network: Network) -> int:
    """Past this many at a time, decoding gets no faster."""
    return 1024 if network.device.type == "cuda" else 128


Watch = Callable[[list[list[Completion]]], None]


class LocalSampler:
    """Samples from one network, rollout after rollout.

    Decode steps are replayed from what `record` makes of them, which on a GPU is CUDA graphs unless it is given.
    Those point into the store and the sampler's weights, so both are then kept. A CPU frees them for the update.
    """

    def __init__(self, network: Network, record: Record | None = None) -> None:
        self.network, self._record = network, record
        self._replays = bool(record) or network.device.type == "cuda"
        self._is_trained = any(weight.requires_grad for weight in network.model.parameters())
        self._may_keep = True
        self._weights: SamplingWeights | None = None
        self._decoder: _Decoder | None = None

    def generate(
        self,
        requests: Sequence[Request],
        group_size: int,
        temperature: float,
        stops: Collection[int],
        max_rows: int | None = None,
        *,
        watch: Watch = lambda groups: None,
    ) -> list[list[Completion]]:
        """`group_size` completions for each request, with at most `max_rows` being decoded at a time.

        On the fast path, `watch` is shown the completions as they grow.
        """
        if not requests:
            return []
        network, max_rows = self.network, max_rows or most_rows(self.network)
        if not network.packed and network.ignores_padding is None:
            network.ignores_padding = ignores_padding(network)
        with self._sampling_weights(), torch.inference_mode(), network.autocast():
            if network.packed:
                decoder = self._decoder_for(
                    size_store(network, requests, group_size, max_rows), group_size, temperature
                )
                scheduler = Scheduler(requests, group_size, stops, decoder.store.rows, decoder.store.slots)
                groups = _Runner(network, decoder.store, scheduler, decoder.stepper, decoder.step).run(watch)
            else:
                groups = generate_stock(network, requests, group_size, temperature, stops, max_rows)
        if not all(math.isfinite(sum(each.logprobs)) for group in groups for each in group):
            advice = "If it has been trained, lower --lr."
            if network.dtype == torch.float16:
                advice += " If not, it overflows float16: add --dtype float32."
            raise Diverged(f"The model's logits are not finite. {advice}")
        return groups

    def stop_keeping(self) -> bool:
        """Free all memory after each rollout from now on. Returns whether any was being kept."""
        was_keeping = bool(self._weights or self._decoder)
        self._may_keep, self._weights, self._decoder = False, None, None
        return was_keeping

    @contextmanager
    def _sampling_weights(self) -> Iterator[None]:
        keeps = False
        try:
            if self._weights and self._is_trained:
                self._weights.refresh()
            elif not self._weights and has_room_for_a_copy(self.network):
                self._weights = SamplingWeights(self.network)
            with self._weights.in_use() if self._weights else nullcontext():
                yield
            keeps = self._may_keep and bool(self._weights) and (self._replays or not self._is_trained)
        finally:
            self._weights = self._weights if keeps else None
            self._decoder = self._decoder if keeps and self._replays else None

    def _decoder_for(self, store: KVStore, group_size: int, temperature: float) -> "_Decoder":
        """One is reused only if it has the very shape that a new one would, so a resumed run rounds the same."""
        shape = (store.slots, store.prompt_length, store.rows, store.new_tokens, group_size, temperature)
        if self._decoder and self._decoder.shape == shape:
            self._decoder.store.clear()
            return self._decoder
        self._decoder = None  # Its graphs share a memory pool, so they must all go together.
        stepper = Stepper(self.network, store, group_size, temperature, BURST if self._replays else 1)
        step = Replayer(stepper, self._record or CudaRecorder()).step if self._replays else stepper.step
        self._decoder = _Decoder(shape, store, stepper, step)
        return self._decoder


def generate(
    network: Network,
    requests: Sequence[Request],
    group_size: int,
    temperature: float,
    stops: Collection[int],
    max_rows: int | None = None,
    *,
    record: Record | None = None,
) -> list[list[Completion]]:
    """A single rollout, which keeps nothing."""
    return LocalSampler(network, record).generate(requests, group_size, temperature, stops, max_rows)


def size_store(network: Network, requests: Sequence[Request], group_size: int, max_rows: int) -> KVStore:
    """The most rows that fit the budget."""
    prompt_length = max(len(request.prompt) for request in requests)
    new_tokens = max(request.max_new_tokens for request in requests)
    if network.device.type == "cuda":
        # Few sizes, so that most rollouts can reuse the last one's graphs. cuBLAS is fastest on aligned ones.
        prompt_length, new_tokens = prompt_length + -prompt_length % 256, new_tokens + -new_tokens % 16
    # A group's last straggler holds its prompt's slot, so there are half as many slots again as groups.
    # A group of one has no straggler, and its spare slots only let several prompts be prefilled together.
    slots_per_row = min(1.5 / group_size, 1.125)
    token_bytes = bytes_per_token(network.attention_shapes, network.dtype, network.device)
    row_bytes = token_bytes * (new_tokens + slots_per_row * prompt_length)
    rows = max(1, min(max_rows, len(requests) * group_size, int(kv_budget(network) / row_bytes)))
    return KVStore(min(len(requests), math.ceil(rows * slots_per_row)), prompt_length, rows, new_tokens)


@dataclass
class _Decoder:
    """A store, with the decode step over it."""

    shape: tuple[float, ...]
    store: KVStore
    stepper: Stepper
    step: Callable[[Bucket], None]


@dataclass
class _Runner:
    """Runs the model on what the scheduler chooses."""

    network: Network
    store: KVStore
    scheduler: Scheduler
    stepper: Stepper
    step: Callable[[Bucket], None]

    def run(self, watch: Watch) -> list[list[Completion]]:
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
        prompts = pack([group[0].request.prompt for group in groups], self.network.device)
        layout = Prefill(self.store, prompts, [group[0].slot for group in groups])
        hidden = self.network.run(prompts.tokens, prompts.positions, layout)
        last_places = torch.stack([path[-1] for path in prompts.paths])
        # A whole group draws its first tokens from one hidden state.
        uniforms = torch.tensor([[stream.uniforms[0] for stream in group] for group in groups], device=hidden.device)
        drawn = sample(self.network.head.logits(hidden[last_places]), uniforms, self.stepper.temperature)
        streams = [stream for group in groups for stream in group]
        self.scheduler.record(streams, *(each.reshape(-1, 1).tolist() for each in drawn))

    def decode(self, streams: list[Stream]) -> None:
        bucket, steps = self.stepper.load(streams)
        for _ in range(steps):
            self.step(bucket)
        self.scheduler.record(streams, *self.stepper.results(len(streams), steps))

    def refill(self) -> None:
        if moves := self.scheduler.refill():
            sources, targets = torch.tensor(moves, device=self.network.device).T
            length = max(len(self.scheduler.running[row].completion.tokens) for _, row in moves)
            self.store.move_rows(sources, targets, length)
