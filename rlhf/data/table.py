"""Examples kept in a temporary file, so that memory does not grow with the data."""

import hashlib
import json
import mmap
import pickle
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from classic.runtime.system.files import writing
from rlhf.data.example import Example
from rlhf.data.identity import message_hashes, row_keys


def _stable_text(cell: object) -> object:
    """For what JSON lacks. A set's order and an object's address differ from one process to the next."""
    return sorted(map(repr, cell)) if isinstance(cell, set | frozenset) else re.sub(r" at 0x\w+", "", repr(cell))


_to_json = json.JSONEncoder(default=_stable_text, skipkeys=True, check_circular=False).encode


@dataclass(frozen=True)
class ExampleTable:
    """Rows are stored whole and not as typed columns, where "007" could turn into 7."""

    storage: mmap.mmap | bytes
    spans: np.ndarray
    """Each row's start and end in the storage."""
    keys: np.ndarray
    """For each row, its prompt's identity and the hash of its whole prompt. [rows, 2]."""
    fingerprint: str
    """Changes whenever anything in the rows that were read does."""

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "ExampleTable":
        offsets, digest = array("q", [0]), hashlib.blake2b(digest_size=8)
        hashes, hash_ends = array("Q"), array("q")
        place = f"the data's table in {tempfile.gettempdir()} (TMPDIR names another place)"
        with writing(place), tempfile.TemporaryFile(buffering=2**20) as file:
            for example in examples:
                fields = tuple(vars(example).values())  # They pickle three times as fast without their names.
                offsets.append(offsets[-1] + file.write(pickle.dumps(fields)))
                hashes.extend(message_hashes(example))
                hash_ends.append(len(hashes))
                content = example.prompt, example.replies, example.columns, example.template_kwargs
                digest.update(_to_json(content).encode())
            file.flush()
            storage = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if hashes else b""
        ends, keys = np.asarray(offsets), row_keys(np.asarray(hashes), np.asarray(hash_ends))
        return cls(storage, np.stack([ends[:-1], ends[1:]], 1), keys, digest.hexdigest())

    @property
    def prompt_keys(self) -> np.ndarray:
        """The same for all the rows of one prompt."""
        return self.keys[:, 0]

    @property
    def description(self) -> str:
        return f"{len(self)} rows, fingerprint {self.fingerprint}"

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Example:
        start, end = self.spans[index].tolist()
        return Example(*pickle.loads(self.storage[start:end]))  # our own bytes, from a file with no name

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def select(self, rows: np.ndarray | slice) -> "ExampleTable":
        return ExampleTable(self.storage, self.spans[rows], self.keys[rows], self.fingerprint)

    def shares_prompts_with(self, other: "ExampleTable") -> np.ndarray:
        return np.asarray(np.isin(self.keys, other.keys).any(1))
