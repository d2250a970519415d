"""The rollout engine: prefill each prompt once, then decode, with finished rows given to waiting ones."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from classic.runtime.errors import Diverged
from rlhf.model.attention.packing import pack
from rlhf.model.batching import micro_batches
from rlhf.model.hardware import has_room_for_a_copy, kv_budget, micro_batch_budget
from rlhf.model.network import Network
from rlhf.rollout.engine.graphs import BURST, CudaRecorder, Record, Replayer
from rlhf.rollout.engine.scheduler import Job, Scheduler, Stream
from rlhf.rollout.engine.step import Stepper
from rlhf.rollout.engine.stock import generate_stock, ignores_padding
from rlhf.rollout.engine.store import Bucket, KVStore, Prefill, bytes_per_token
from rlhf.rollout.engine.weights import SamplingWeights
from rlhf.rollout.sampling import Request, Sampler, Session, sample
from rlhf.types import Completion, Continuation


def most_rows(network: Network) -> int:
    """Past this many at a time, decoding gets no faster."""
    return 1024 if network.device.type == "cuda" else 128


class LocalSampler(Sampler):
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

    @contextmanager
    def open(
        self, group_size: int, temperature: float, stops: Collection[int], max_rows: int | None = None
    ) -> Iterator[Session]:
        network = self.network
        if not network.packed and network.ignores_padding is None:
            network.ignores_padding = ignores_padding(network)
        session = _Session(self, group_size, temperature, stops, max_rows or most_rows(network))
        with self._sampling_weights(), torch.inference_mode(), network.autocast():
            yield session
            session.runner = None  # It holds the store, which a CPU frees for the update.
        if not all(math.isfinite(sum(each.logprobs)) for each in session.completions):
            advice = "If it has been trained, lower --lr."
            if network.dtype == torch.float16:
                advice += " If not, it overflows float16: add --dtype float32."
            raise Diverged(f"The model's logits are not finite. {advice}")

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

    def decoder_for(self, store: KVStore, group_size: int, temperature: float) -> "_Decoder":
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
class _Session:
    """A store is sized for the first requests. Later ones join in if they fit it, and otherwise wait for the next."""

    sampler: LocalSampler
    group_size: int
    temperature: float
    stops: Collection[int]
    max_rows: int
    waiting: list[Job] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    runner: "_Runner | None" = None

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or (self.runner and self.runner.scheduler.has_work))

    def submit(self, requests: Sequence[Request]) -> list[list[Completion]]:
        jobs = [(each, [Completion(each.prompt, []) for _ in range(self.group_size)]) for each in requests]
        self.completions += [completion for _, group in jobs for completion in group]
        self.waiting += [job for job in jobs if not (self.runner and self.runner.fits(job[0]))]
        if self.runner:
            self.runner.scheduler.add([job for job in jobs if self.runner.fits(job[0])])
        return [group for _, group in jobs]

    def step(self) -> None:
        if self.waiting and not (self.runner and self.runner.scheduler.has_work):
            jobs, self.waiting, self.runner, network = self.waiting, [], None, self.sampler.network
            if not network.packed:
                return generate_stock(network, jobs, self.temperature, self.stops, self.max_rows)
            store = size_store(network, [request for request, _ in jobs], self.group_size, self.max_rows)
            decoder = self.sampler.decoder_for(store, self.group_size, self.temperature)
            scheduler = Scheduler(self.stops, store.rows, store.slots)
            scheduler.add(jobs)
            self.runner = _Runner(network, decoder.store, scheduler, decoder.stepper, decoder.step)
        return self.runner.run_once() if self.runner else None


@dataclass
class _Runner:
    """Runs the model on what the scheduler chooses."""

    network: Network
    store: KVStore
    scheduler: Scheduler
    stepper: Stepper
    step: Callable[[Bucket], None]

    def __post_init__(self) -> None:
        self.prefill_budget = micro_batch_budget([self.network], self.store.prompt_length)

    def fits(self, request: Request) -> bool:
        return len(request.prompt) <= self.store.prompt_length and request.max_new_tokens <= self.store.new_tokens

    def run_once(self) -> None:
        admitted = self.scheduler.admit()
        prompts = [[Continuation.after(group[0].request.prompt)] for group in admitted]
        for batch in micro_batches(prompts, self.prefill_budget, packed=True):
            self.prefill(admitted[batch])
        self.refill()
        if self.scheduler.running:
            self.decode(self.scheduler.running)
            self.refill()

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
