"""The split of format version 1, so that a run stored in it goes on with its own held-out rows."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rlhf.data.example import Example, text_of
from rlhf.data.table import ExampleTable

SETUP = {"split": "version 1"}
"""A resumed run is stored in the present format, and is known by this from then on."""


def made(record: Mapping[str, Any]) -> bool:
    """Whether a run's config.json is that of a run which began in this version."""
    return record.get("format_version") == 1 or SETUP.items() <= record.get("setup", {}).items()


def split(train: ExampleTable, test: ExampleTable | None, limit: int) -> tuple[ExampleTable, ExampleTable]:
    train, keys = _with_keys(train)
    if not limit:
        return train, _with_keys(ExampleTable.of([]))[0]
    if test is None:
        distinct, counts = np.unique(keys, return_counts=True)
        enough = int(np.searchsorted(counts.cumsum(), limit)) + 1
        held = np.isin(keys, distinct[: min(enough, max(1, round(0.1 * len(distinct))), len(distinct) - 1)])
        return train.select(~held), train.select(held).select(slice(limit))
    test, test_keys = _with_keys(test)
    seen = np.isin(keys, test_keys[:limit])
    return train if seen.all() else train.select(~seen), test.select(slice(limit))


def _with_keys(table: ExampleTable) -> tuple[ExampleTable, np.ndarray]:
    keys, digest = [], hashlib.blake2b(digest_size=8)
    for example in table:
        keys.append(_prompt_key(example))
        digest.update(repr((keys[-1], tuple(map(text_of, example.replies)), example.columns.get("answer"))).encode())
    return replace(table, fingerprint=digest.hexdigest()), np.array(keys, np.uint64)


def _prompt_key(example: Example) -> int:
    texts = [message["content"].strip() for message in example.prompt]
    text = "\0".join(texts if any(texts) else sorted(map(text_of, example.replies)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
