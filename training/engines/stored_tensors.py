"""The parts of a checkpoint, and the tensors in each, whether they are stored whole or in slices."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from training.engines.shards import Shard

MODEL = "model"
OPTIMIZER = "optimizer"
"""With several networks, each has a part `optimizer.NETWORK` instead."""
AVERAGE = "ema"
FURTHER_STATE = "state"
_SLICE = re.compile(r"(?P<key>.+)\[(?P<start>\d+):(?P<end>\d+)\]")


def stored_name(shard: Shard) -> str:
    """A whole tensor is stored under its key, and a slice as `key[start:end]`."""
    return shard.key if shard.is_whole else f"{shard.key}[{shard.start}:{shard.end}]"


@dataclass(frozen=True)
class _StoredSlice:
    file: Path
    name: str
    start: int
    end: int

    def values(self) -> torch.Tensor:
        """[elements]. The file is mapped into memory, so only the elements that are used get read."""
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.name).reshape(-1)


class StoredTensors(Mapping[str, torch.Tensor]):
    """The tensors of one part of a checkpoint. Each is read when it is asked for, and none is kept."""

    def __init__(self, files: list[Path], sliced_shapes: Mapping[str, list[int]]) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self._slices: dict[str, list[_StoredSlice]] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                for name in sorted(file.keys()):
                    match = _SLICE.fullmatch(name)
                    if match:
                        key = match["key"]
                        shape = torch.Size(sliced_shapes[key])
                        stored = _StoredSlice(path, name, int(match["start"]), int(match["end"]))
                    else:
                        key = name
                        shape = torch.Size(file.get_slice(name).get_shape())
                        stored = _StoredSlice(path, name, 0, shape.numel())
                    self.shapes[key] = shape
                    self._slices.setdefault(key, []).append(stored)
        for slices in self._slices.values():
            slices.sort(key=lambda stored: stored.start)

    def read(self, key: str, start: int, end: int) -> torch.Tensor:
        """[end - start] elements of the flattened tensor, however they were sliced when they were saved."""
        if start == end:
            return self._slices[key][0].values()[:0]
        pieces = [
            stored.values()[max(0, start - stored.start) : end - stored.start]
            for stored in self._slices[key]
            if stored.start < end and start < stored.end
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def __getitem__(self, key: str) -> torch.Tensor:
        shape = self.shapes[key]
        return self.read(key, 0, math.prod(shape)).view(shape)

    def __contains__(self, key: object) -> bool:
        return key in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
