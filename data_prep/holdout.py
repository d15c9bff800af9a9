"""Chooses the rows to hold out for evaluation."""

import hashlib
from array import array
from collections import defaultdict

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


class Side:
    """The examples of one split, by their content and by the origin that several may share."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._keys = array("Q")
        self._positions_by_origin: dict[str, list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, digest: bytes, origin: str) -> None:
        if origin:
            self._positions_by_origin[origin].append(len(self._keys))
        self._keys.append(content_key(self._seed, digest))

    def keys_by_origin(self) -> np.ndarray:
        """For `hold_out`. An origin's key comes from its examples and not its path, so that the data may move."""
        keys = np.array(self._keys)
        for positions in self._positions_by_origin.values():
            own_keys = sorted(set(keys[positions].tolist()))
            if len(own_keys) > 1:
                keys[positions] = content_key(self._seed, *own_keys)
        return keys

    def shared_with(self, other: "Side") -> list[int]:
        """The positions of the examples whose content or origin the other side has too."""
        is_shared = np.isin(np.array(self._keys), np.array(other._keys))
        for origin in self._positions_by_origin.keys() & other._positions_by_origin.keys():
            is_shared[self._positions_by_origin[origin]] = True
        return np.flatnonzero(is_shared).tolist()
