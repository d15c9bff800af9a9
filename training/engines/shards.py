"""The part of a tensor that one rank holds, writes or reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Shard:
    """Consecutive elements of a flattened tensor."""

    key: str
    shape: tuple[int, ...]
    """This is the shape of the whole tensor."""
    start: int
    values: torch.Tensor
    """[elements]"""

    @classmethod
    def whole(cls, key: str, tensor: torch.Tensor) -> "Shard":
        return cls(key, tuple(tensor.shape), 0, tensor.detach().reshape(-1))

    @property
    def end(self) -> int:
        return self.start + len(self.values)

    @property
    def is_whole(self) -> bool:
        return len(self.values) == math.prod(self.shape)


@dataclass(frozen=True)
class Span:
    """The elements from `start` up to `end` of a flattened tensor, which are the job of one rank."""

    rank: int
    start: int
    end: int


def split_evenly(sizes: Mapping[str, int], world_size: int) -> dict[str, list[Span]]:
    """Lays tensors of these sizes end to end, and cuts the line into one equal stretch for each rank."""
    per_rank = max(1, math.ceil(sum(sizes.values()) / world_size))
    spans: dict[str, list[Span]] = {}
    offset = 0
    for key, size in sizes.items():
        first_rank = min(offset // per_rank, world_size - 1)
        last_rank = max(first_rank, (offset + size - 1) // per_rank)
        spans[key] = []
        for rank in range(first_rank, last_rank + 1):
            start = max(0, rank * per_rank - offset)
            end = min(size, (rank + 1) * per_rank - offset)
            spans[key].append(Span(rank, start, end))
        offset += size
    return spans


def even_share(tensors: Mapping[str, torch.Tensor], rank: int, world_size: int) -> list[Shard]:
    """One rank's share of tensors that every rank holds whole."""
    sizes = {key: tensor.numel() for key, tensor in tensors.items()}
    shards = []
    for key, spans in split_evenly(sizes, world_size).items():
        for span in spans:
            if span.rank == rank:
                whole = Shard.whole(key, tensors[key])
                shards.append(Shard(key, whole.shape, span.start, whole.values[span.start : span.end]))
    return shards
