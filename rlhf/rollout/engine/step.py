"""The decode step. It works in fixed buffers and reads nothing back, so a GPU can replay it as a CUDA graph."""

from collections.abc import Sequence

import numpy as np
import torch

from rlhf.model.network import Network
from rlhf.rollout.engine.decode import Decode
from rlhf.rollout.engine.scheduler import Stream
from rlhf.rollout.engine.store import Bucket, KVStore
from rlhf.rollout.sampling import sample


class Stepper:
    """Takes up to `burst` steps between `load` and `results`.

    A row that stops mid-burst keeps decoding, and its extra tokens are discarded.
    """

    def __init__(self, network: Network, store: KVStore, group_size: int, temperature: float, burst: int) -> None:
        self.network, self.store, self.group_size, self.temperature = network, store, group_size, temperature
        self.burst = burst
        with network.device:
            self.table = torch.zeros(6, store.rows, dtype=torch.long)
            self.row_of_member = torch.zeros(store.slots, group_size, dtype=torch.long)
            self.step_index = torch.zeros(1, dtype=torch.long)
            self.drawn = torch.zeros(store.rows, burst, dtype=torch.long)
            self.uniforms, self.logprobs = torch.zeros(store.rows, burst), torch.zeros(store.rows, burst)

    def load(self, streams: Sequence[Stream], paused: Sequence[Stream] = ()) -> tuple[Bucket, int]:
        """Put the streams in the first rows. Returns how much of the store they use, and how many steps to take."""
        table = np.zeros(self.table.shape[::-1], np.int64)
        uniforms = np.zeros(self.uniforms.shape, np.float32)
        for row, stream in enumerate(streams):
            tokens, length = stream.completion.tokens, stream.own_length
            last = length + stream.request.max_new_tokens - len(tokens)
            table[row] = tokens[-1], stream.slot, stream.member, stream.prompt_length, length, last
            upcoming = stream.uniforms[len(tokens) : len(tokens) + self.burst]
            uniforms[row, : len(upcoming)] = upcoming
        # A graph's spare rows may be theirs. What it writes there must go after all that they have stored.
        table[len(streams) : len(streams) + len(paused), 4:] = np.array([each.own_length for each in paused])[:, None]
        _, slots, members, prompt_lengths, generated_lengths, last_lengths = table[: len(streams)].T
        row_of_member = np.zeros(self.row_of_member.shape, np.int64)
        row_of_member[slots, members] = np.arange(len(streams))
        for buffer, values in ((self.table, table.T), (self.uniforms, uniforms), (self.row_of_member, row_of_member)):
            buffer.copy_(torch.from_numpy(values))
        self.step_index.zero_()

        steps = min(self.burst, int((last_lengths - generated_lengths).max()))
        oldest = min(int(generated_lengths.max()) + steps, self.store.new_tokens)
        return Bucket(len(streams), int(slots.max()) + 1, int(prompt_lengths.max()), oldest), steps

    def step(self, bucket: Bucket) -> None:
        rows = slice(bucket.rows)
        tokens, slots, members, prompt_lengths, generated_lengths, last_lengths = self.table[:, rows]
        layout = Decode(
            self.store, bucket, slots, members, self.row_of_member[: bucket.slots], prompt_lengths, generated_lengths
        )
        logits = self.network.head.logits(self.network.run(tokens, layout.positions, layout))
        drawn, logprobs = sample(logits, self.uniforms[rows].index_select(1, self.step_index), self.temperature)
        self.drawn[rows].index_copy_(1, self.step_index, drawn)
        self.logprobs[rows].index_copy_(1, self.step_index, logprobs)
        tokens.copy_(drawn[:, 0])
        generated_lengths.copy_(torch.minimum(generated_lengths + 1, last_lengths))
        self.step_index.add_(1)

    def results(self, rows: int, steps: int) -> tuple[list[list[int]], list[list[float]]]:
        return self.drawn[:rows, :steps].tolist(), self.logprobs[:rows, :steps].tolist()
