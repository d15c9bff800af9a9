"""Chooses the rows to hold out for evaluation."""

import hashlib

import numpy as np


def content_key(seed: int, *content: object) -> int:
    """A seeded random number that copies of a row share, wherever they stand in the data."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *content)).encode(), digest_size=8).digest())


def hold_out(keys: np.ndarray, share: float) -> np.ndarray:
    """A mask over the rows. Copies stay on one side, and each side gets a row if there are two different ones."""
    distinct = np.unique(keys)
    if share == 0 or len(distinct) < 2:
        return np.zeros(len(keys), dtype=bool)
    count = min(max(1, round(share * len(distinct))), len(distinct) - 1)
    return keys < distinct[count]
