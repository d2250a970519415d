"""When two rows count as the same prompt. One rule serves every trainer, every split and `rlhf eval`.

A row goes by its user's first message, whatever its case, its spacing and our suffix, so that the turns of a
conversation stay together. An opening that many conversations share, such as a greeting or a few-shot prefix,
tells none of them apart, so those go by the message that follows it. The system prompt counts only where one
message from the user, such as "Sum it up", is in much of the data.
"""

import hashlib
import unicodedata

import numpy as np

from classic.runtime.verdict import FEWEST_UNITS
from rlhf.data.example import Example, text_of

_MOST_CONTINUATIONS = 20


def message_hashes(example: Example) -> list[int]:
    """Three numbers for each of the user's messages, and last for any system prompt.

    They are its own hash, the hash of all of them up to it, and whether it is the system prompt.
    """
    texts = [(message["content"], False) for message in example.prompt if message["role"] == "user"]
    if texts and example.suffix:
        texts[-1] = texts[-1][0].removesuffix(example.suffix), False
    if example.prompt[0]["role"] == "system":
        texts.append((example.prompt[0]["content"], True))
    if not any(text for text, _ in texts):  # Running text and pairs with no prompt go by their replies.
        texts = [("\0".join(sorted(map(text_of, example.replies or [example.prompt]))), False)]
    hashes: list[int] = []
    so_far = 0
    for text, is_system in texts:
        plain = "".join(unicodedata.normalize("NFKC", text).casefold().replace(" ", "").split())
        own = int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest())
        so_far = (31 * so_far + own) % 2**64
        hashes += own, so_far, is_system
    return hashes


def row_keys(hashes: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each row's identity and the hash of its whole prompt, from all rows' `message_hashes`. → [rows, 2]."""
    own, so_far, is_system = hashes.reshape(-1, 3).T
    last = ends // 3 - 1
    if len(own) == len(last):
        return np.stack([own, so_far], 1)
    has_next = np.ones(len(own), bool)
    has_next[last] = False
    _, distinct = np.unique(so_far[1:][has_next[:-1]], return_index=True)
    openings, counts = np.unique(so_far[has_next][distinct], return_counts=True)
    continuations = counts[np.searchsorted(openings, so_far).clip(max=len(openings) - 1)] * has_next

    prompts = len(np.unique(so_far[last]))
    most = np.clip(prompts // 2, 1, _MOST_CONTINUATIONS)
    is_shared = continuations > np.where(np.roll(is_system, -1), max(most, prompts // FEWEST_UNITS), most)
    first = np.concatenate([[0], last[:-1] + 1])
    after_shared = np.maximum.reduceat(np.where(is_shared, np.arange(1, len(own) + 1), 0), first)
    return np.stack([own[np.maximum(first, after_shared)], so_far[last]], 1)
