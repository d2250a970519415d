"""The rollout engine: prefill each prompt once, then decode, with finished rows given to waiting ones."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from classic.runtime.errors import Diverged
from rlhf.model.hardware import has_room_for_a_copy, kv_budget
from rlhf.model.network import Network
from rlhf.rollout.engine.graphs import BURST, CudaRecorder, Record, Replayer
from rlhf.rollout.engine.runner import Decoder, Runner
from rlhf.rollout.engine.scheduler import Job, Scheduler
from rlhf.rollout.engine.step import Stepper
from rlhf.rollout.engine.stock import generate_stock, ignores_padding
from rlhf.rollout.engine.store import KVStore, bytes_per_token
from rlhf.rollout.engine.weights import SamplingWeights
from rlhf.rollout.sampling import Request, Sampler, Session
from rlhf.types import Completion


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
        self._decoder: Decoder | None = None

    @contextmanager
    def open(
        self, group_size: int, temperature: float, stops: Collection[int], max_rows: int | None = None
    ) -> Iterator[Session]:
        network = self.network
        if not network.packed and network.ignores_padding is None:
            network.ignores_padding = ignores_padding(network)
        session = _Session(self, group_size, temperature, stops, max_rows or most_rows(network))
        with self._sampling_weights():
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

    def decoder_for(self, store: KVStore, group_size: int, temperature: float) -> Decoder:
        """One is reused only if it has the very shape that a new one would, so a resumed run rounds the same."""
        shape = (store.slots, store.prompt_length, store.rows, store.new_tokens, group_size, temperature)
        if self._decoder and self._decoder.shape == shape:
            self._decoder.store.clear()
            return self._decoder
        self._decoder = None  # Its graphs share a memory pool, so they must all go together.
        stepper = Stepper(self.network, store, group_size, temperature, BURST if self._replays else 1)
        step = Replayer(stepper, self._record or CudaRecorder()).step if self._replays else stepper.step
        self._decoder = Decoder(shape, store, stepper, step)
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
    growth = 0
    if any(request.may_continue for request in requests):  # Room for a few turns now, and a budget for several more.
        new_tokens = min(2 * new_tokens + 128, network.context_length)
        growth = min(2 * new_tokens, network.context_length - new_tokens)
    if network.device.type == "cuda":
        # Few sizes, so that most rollouts can reuse the last one's graphs. cuBLAS is fastest on aligned ones.
        prompt_length, new_tokens = prompt_length + -prompt_length % 256, new_tokens + -new_tokens % 16
    # A group's last straggler holds its prompt's slot, so there are half as many slots again as groups.
    # A group of one has no straggler, and its spare slots only let several prompts be prefilled together.
    slots_per_row = min(1.5 / group_size, 1.125)
    token_bytes = bytes_per_token(network.attention_shapes, network.dtype, network.device)
    row_bytes = token_bytes * (new_tokens + growth + slots_per_row * prompt_length)
    rows = max(1, min(max_rows, len(requests) * group_size, int(kv_budget(network) / row_bytes)))
    return KVStore(min(len(requests), math.ceil(rows * slots_per_row)), prompt_length, rows, new_tokens)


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
    runner: Runner | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or (self.runner and self.runner.scheduler.has_work))

    @property
    def busy(self) -> int:
        return len(self.runner.scheduler.running) + len(self.runner.extended) if self.runner else 0

    def submit(self, requests: Sequence[Request]) -> list[list[Completion]]:
        jobs = [(each, [Completion(each.prompt, []) for _ in range(self.group_size)]) for each in requests]
        self.completions += [completion for _, group in jobs for completion in group]
        self.waiting += [job for job in jobs if not (self.runner and self.runner.fits(job[0]))]
        if self.runner:
            self.runner.scheduler.add([job for job in jobs if self.runner.fits(job[0])])
        return [group for _, group in jobs]

    def extend(self, completion: Completion, request: Request) -> Completion:
        self.completions.append(following := Completion(request.prompt, []))
        if self.runner:
            self.runner.extend(completion, request, following)
        else:  # The stock path keeps nothing between turns.
            self.waiting.append((request, [following]))
        return following

    def release(self, completion: Completion) -> None:
        if self.runner:
            self.runner.scheduler.release(self.runner.handed_out.pop(id(completion)))

    def step(self) -> list[Completion]:
        network = self.sampler.network
        with torch.inference_mode(), network.autocast():  # Not between steps, where an environment's code runs.
            if self.waiting and not (self.runner and self.runner.scheduler.has_work):
                jobs, self.waiting, self.runner = self.waiting, [], None
                if not network.packed:
                    generate_stock(network, jobs, self.temperature, self.stops, self.max_rows)
                    return [each for request, group in jobs if request.may_continue for each in group]
                store = size_store(network, [request for request, _ in jobs], self.group_size, self.max_rows)
                scheduler = Scheduler(self.stops, store.rows, store.slots)
                scheduler.add(jobs)
                decoder = self.sampler.decoder_for(store, self.group_size, self.temperature)
                self.runner = Runner(network, scheduler, decoder, self.sampler.decoder_for)
            return self.runner.run_once() if self.runner else []
