from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from data_prep.llm.encoding import MAX_PIECE_CHARACTERS

Item = TypeVar("Item")


def in_batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists of a bounded number of characters."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item) + 200
        if size >= MAX_PIECE_CHARACTERS // 4:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
