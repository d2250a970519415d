"""On a GPU, launching a decode step's kernels takes longer than running them. So steps are recorded and replayed."""

from collections.abc import Callable
from functools import cache, partial

import torch

from classic.runtime.errors import first_line
from classic.runtime.logging.terminal import say
from rlhf.model.kernels import gpu
from rlhf.model.memory import is_out_of_memory
from rlhf.rollout.engine.step import Stepper
from rlhf.rollout.engine.store import Bucket

Action = Callable[[], None]
Record = Callable[[Action, Action], Action]
"""Turns work into a replay of it. If it runs the work to do so, it calls the second action, which undoes that."""

BURST = 8
_FEWEST_ROWS, _FEWEST_SLOTS, _FEWEST_TOKENS = 32, 64, 128


class Replayer:
    """Steps by recordings, one for each bucket of sizes. They point into a store, and go with it."""

    def __init__(self, stepper: Stepper, record: Record) -> None:
        self.stepper, self.record = stepper, record
        self.replays: dict[Bucket, Action] = {}

    def step(self, bucket: Bucket) -> None:
        network, bucket = self.stepper.network, self._padded(bucket)
        if network.can_replay is None:
            obstacle = self._obstacle(bucket)
            network.can_replay = not obstacle
            if obstacle:
                say(f"Decoding runs without CUDA graphs, and so more slowly: {obstacle}.")
        if not network.can_replay:
            return self.stepper.step(bucket)
        if bucket not in self.replays:
            self._record(bucket)
        return self.replays[bucket]()

    def _padded(self, bucket: Bucket) -> Bucket:
        """One of a few sizes, so that there are few graphs."""
        store = self.stepper.store
        rows = _rounded_up(bucket.rows, _FEWEST_ROWS, store.rows)
        if gpu.runs_on(self.stepper.network.device):  # Its attention costs the same whatever the other sizes are.
            return Bucket(
                min(rows, bucket.rows + -bucket.rows % 64), store.slots, store.prompt_length, store.new_tokens
            )
        slots = _rounded_up(bucket.slots, _FEWEST_SLOTS, store.slots)
        generated_lengths = _rounded_up(bucket.generated_lengths, _FEWEST_TOKENS, store.new_tokens)
        return Bucket(rows, slots, store.prompt_length, generated_lengths)

    def _record(self, bucket: Bucket) -> None:
        self.replays[bucket] = self.record(partial(self.stepper.step, bucket), self._rewinder())

    def _obstacle(self, bucket: Bucket) -> str | None:
        """Once for each network: see that a replayed step gives what an ordinary one does."""
        stepper, rewind = self.stepper, self._rewinder()
        stepper.step(bucket)
        expected = stepper.table.clone(), stepper.logprobs.clone()
        rewind()
        try:
            self._record(bucket)
            stepper.logprobs.zero_()
            self.replays[bucket]()
            # Rounding may tip a draw over to the next token, though not in many rows.
            agree = (stepper.table == expected[0]).all(0) & ((stepper.logprobs - expected[1]).abs() < 0.05).all(1)
            return None if agree[: bucket.rows].float().mean() > 0.9 else "a replayed step differs from an ordinary one"
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return f"this model's step cannot be recorded ({first_line(error)})"
        finally:
            rewind()

    def _rewinder(self) -> Action:
        """Undoes steps. What they wrote to the store is simply written again."""
        table, turn = self.stepper.table.clone(), self.stepper.step_index.clone()

        def rewind() -> None:
            self.stepper.table.copy_(table)
            self.stepper.step_index.copy_(turn)

        return rewind


class CudaRecorder:
    def __init__(self) -> None:
        torch.cuda.empty_cache()  # the last store's pool, which the allocator cannot free in the middle of a capture
        self.pool = torch.cuda.graph_pool_handle()  # one step runs at a time, so all can share their scratch memory

    def __call__(self, work: Action, rewind: Action) -> Action:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # A warm-up, in which reading from the device is an ordinary error. In a capture it would break the stream.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                rewind()
                stream.synchronize()
            # Not `torch.cuda.graph`, which empties the allocator's cache every time. NCCL's own thread may carry on.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _rounded_up(size: int, least: int, most: int) -> int:
    """The next power of two."""
    return min(max(least, 1 << (size - 1).bit_length()), most)
