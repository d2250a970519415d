"""The rollout engine: prefill each prompt once, then decode, with finished rows given to waiting ones."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from classic.runtime.errors import Diverged
from rlhf.group import Continuation
from rlhf.model.batching import micro_batches
from rlhf.model.hardware import kv_budget, micro_batch_budget
from rlhf.model.layers import frozen
from rlhf.model.network import Network
from rlhf.model.packing import pack
from rlhf.rollout.sampling import Completion, Request, sample
from rlhf.rollout.scheduler import Scheduler, Stream
from rlhf.rollout.stock import generate_stock
from rlhf.rollout.store import Decode, KVStore, Prefill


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
) -> list[list[Completion]]:
    """`group_size` completions for each request, with at most `max_rows` being decoded at a time."""
    if not requests:
        return []
    max_rows = max_rows or most_rows(network)
    with frozen(network.model, network.dtype), torch.inference_mode(), network.autocast():
        if network.packed:
            store = size_store(network, requests, group_size, max_rows)
            scheduler = Scheduler(requests, group_size, stops, store.rows, store.slots)
            groups = _Runner(network, store, scheduler, group_size, temperature).run()
        else:
            groups = generate_stock(network, requests, group_size, temperature, stops, max_rows)
    if not all(math.isfinite(sum(each.logprobs)) for group in groups for each in group):
        raise Diverged("The model's logits are not finite. If it has been trained, lower --lr.")
    return groups


def size_store(network: Network, requests: Sequence[Request], group_size: int, max_rows: int) -> KVStore:
    """The most rows that fit the budget."""
    prompt_length = max(len(request.prompt) for request in requests)
    new_tokens = max(request.max_new_tokens for request in requests)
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
    group_size: int
    temperature: float

    def run(self) -> list[list[Completion]]:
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
        return self.scheduler.groups

    def prefill(self, groups: list[list[Stream]]) -> None:
        prompts = pack([group[0].request.prompt for group in groups], self.network.device)
        layout = Prefill(self.store, prompts, [group[0].slot for group in groups])
        hidden = self.network.run(prompts.tokens, prompts.positions, layout)
        last_places = torch.stack([path[-1] for path in prompts.paths])
        self.draw(hidden[last_places], [stream for group in groups for stream in group])

    def decode(self, streams: list[Stream]) -> None:
        table = np.array(
            [
                (
                    s.completion.tokens[-1],
                    s.slot,
                    s.member,
                    len(s.request.prompt),
                    len(s.completion.tokens) - 1,
                )
                for s in streams
            ]
        ).T.copy()
        tokens, slots, members, prompt_lengths, ages = torch.from_numpy(table).to(self.network.device)
        _, last_slot, _, longest, oldest = table.max(1).tolist()
        layout = Decode(
            self.store,
            slots,
            members,
            prompt_lengths,
            ages,
            self.group_size,
            last_slot + 1,
            longest,
            oldest + 1,
        )
        self.draw(self.network.run(tokens, layout.positions, layout), streams)

    def draw(self, hidden: torch.Tensor, streams: list[Stream]) -> None:
        """Sample each stream's next token. After a prefill, a whole group draws from one hidden state."""
        uniforms = np.array([stream.uniforms[len(stream.completion.tokens)] for stream in streams])
        per_state = torch.from_numpy(uniforms).to(hidden.device).view(len(hidden), -1)
        tokens, logprobs = sample(self.network.head.logits(hidden), per_state, self.temperature)
        self.scheduler.record(streams, tokens.flatten().tolist(), logprobs.flatten().tolist())

    def refill(self) -> None:
        if moves := self.scheduler.refill():
            sources, targets = torch.tensor(moves, device=self.network.device).T
            length = max(len(self.scheduler.running[row].completion.tokens) for _, row in moves)
            self.store.move_rows(sources, targets, length)
