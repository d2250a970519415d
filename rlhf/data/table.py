"""Examples kept in a temporary file, so that memory does not grow with the data."""

import hashlib
import mmap
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from classic.runtime.files import writing
from rlhf.data.example import Example, text_of

HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Table:
    """Rows are stored whole and not as typed columns, where "007" could turn into 7."""

    storage: mmap.mmap | bytes
    spans: np.ndarray
    """Each row's start and end in the storage."""
    prompt_keys: np.ndarray
    fingerprint: str
    """Changes whenever the prompts or the replies that were read do."""

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Table":
        offsets, keys, digest = array("q", [0]), array("Q"), hashlib.blake2b(digest_size=8)
        place = f"the data's table in {tempfile.gettempdir()} (TMPDIR names another place)"
        with writing(place), tempfile.TemporaryFile() as file:
            for example in examples:
                offsets.append(offsets[-1] + file.write(pickle.dumps(example)))
                keys.append(example.prompt_key())
                replies = tuple(map(text_of, example.replies))
                digest.update(repr((keys[-1], replies, example.columns.get("answer"))).encode())
                if example.template_kwargs:
                    digest.update(repr(example.template_kwargs).encode())
            file.flush()
            storage = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if keys else b""
        ends = np.asarray(offsets)
        return cls(storage, np.stack([ends[:-1], ends[1:]], 1), np.asarray(keys), digest.hexdigest())

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Example:
        start, end = self.spans[index].tolist()
        return pickle.loads(self.storage[start:end])  # our own bytes, from a file with no name

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def select(self, rows: np.ndarray | slice) -> "Table":
        return Table(self.storage, self.spans[rows], self.prompt_keys[rows], self.fingerprint)

    def hold_out(self, limit: int) -> tuple["Table", "Table"]:
        """Training rows, and a tenth of the prompts with all their rows, but no more than `limit` needs.

        The choice follows the prompts' hashes and not the seed, so that runs are judged on the same rows.
        """
        keys, counts = np.unique(self.prompt_keys, return_counts=True)
        enough = int(np.searchsorted(counts.cumsum(), limit)) + 1
        count = min(enough, max(1, round(HELD_OUT_SHARE * len(keys))), len(keys) - 1)
        held = np.isin(self.prompt_keys, keys[:count])
        return self.select(~held), self.select(held)
