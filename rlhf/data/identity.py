"""When two rows count as the same prompt. One rule serves every trainer, every split and `rlhf eval`.

A row goes by its user's first message, whatever its case, its spacing and our suffix, so that the turns of a
conversation stay together. An opening that many conversations share, such as a greeting or a few-shot prefix,
tells none of them apart, so those go by the message that follows it.
"""

import hashlib
import unicodedata

import numpy as np

from rlhf.data.example import Example, text_of

_MOST_CONTINUATIONS = 20


def prefix_keys(example: Example) -> list[int]:
    """A hash of the user's messages up to each one of them, and then one with the system prompt too, if any."""
    texts = [message["content"] for message in example.prompt if message["role"] == "user"]
    if texts and example.suffix:
        texts[-1] = texts[-1].removesuffix(example.suffix)
    if example.prompt[0]["role"] == "system":
        texts.append(example.prompt[0]["content"])
    if not any(texts):  # Running text and pairs with no prompt go by their replies.
        texts = ["\0".join(sorted(map(text_of, example.replies or [example.prompt])))]
    digest, keys = hashlib.blake2b(digest_size=8), []
    for text in texts:
        digest.update("".join(unicodedata.normalize("NFKC", text).casefold().split()).encode() + b"\0")
        keys.append(int.from_bytes(digest.digest()))
    return keys


def identities(keys: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each row's key among all rows' `prefix_keys`, which lie end to end and stop at `ends`."""
    if len(keys) == len(ends):
        return keys
    is_last = np.zeros(len(keys), bool)
    is_last[ends - 1] = True
    _, distinct = np.unique(keys[1:][~is_last[:-1]], return_index=True)
    openings, continuations = np.unique(keys[~is_last][distinct], return_counts=True)
    most = np.clip(len(np.unique(keys[is_last])) // 2, 1, _MOST_CONTINUATIONS)
    is_shared = np.isin(keys, openings[continuations > most]) & ~is_last
    starts = np.concatenate([[0], ends[:-1]])
    after_shared = np.maximum.reduceat(np.where(is_shared, np.arange(1, len(keys) + 1), 0), starts)
    return keys[np.maximum(starts, after_shared)]
