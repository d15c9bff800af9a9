"""Sequences side by side in bins of one length, so that one batched product attends within all of them.

A bin is as long as the longest sequence, and short ones share a bin. One long sequence among short ones therefore
costs about as much as the same number of positions in long sequences, far less than padding each to the longest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from modeling.host_values import to_device

_ALIGNMENT = 8  # tensor cores and fused attention kernels want lengths that are a multiple of this


@dataclass
class Bins:
    slots: torch.Tensor
    """[positions]: where each position lies in the flattened bins."""
    starts: torch.Tensor
    """[bins, length]: where in its bin the sequence of each slot starts. An empty slot is a sequence of its own."""
    ends: torch.Tensor
    """[bins, length]: one past its last slot."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, fewest: int = 1) -> "Bins":
        """For sequences of these lengths that are laid end to end."""
        bin_length = max(lengths) + -max(lengths) % _ALIGNMENT
        first_slots = _first_fit(lengths, bin_length)
        count = max(first_slots.max() // bin_length + 1, fewest)
        slots = first_slots.repeat(lengths) + offsets_within(lengths)

        starts = np.tile(np.arange(bin_length), count)
        ends = starts + 1
        starts[slots] = (first_slots % bin_length).repeat(lengths)
        ends[slots] = starts[slots] + np.repeat(lengths, lengths)
        return cls(
            to_device(slots, device),
            to_device(starts.reshape(count, bin_length), device),
            to_device(ends.reshape(count, bin_length), device),
        )

    def same_sequence(self) -> torch.Tensor:
        """[bins, length, length]: whether two slots belong to one sequence."""
        return self.starts[:, :, None] == self.starts[:, None, :]

    def fill(self, values: torch.Tensor) -> torch.Tensor:
        """From [positions, ...] to [bins, length, ...], with zeros in the empty slots."""
        flat = values.new_zeros(self.starts.numel(), *values.shape[1:])
        return flat.index_copy_(0, self.slots, values).unflatten(0, self.starts.shape)

    def unpack(self, binned: torch.Tensor) -> torch.Tensor:
        """From [bins, length, ...] back to [positions, ...]."""
        return binned.flatten(0, 1).index_select(0, self.slots)


def offsets_within(lengths: Sequence[int]) -> np.ndarray:
    """Each position's index in its own sequence: lengths 2 and 3 give 0, 1, 0, 1, 2."""
    firsts = np.cumsum(lengths) - lengths
    return np.arange(sum(lengths)) - firsts.repeat(lengths)


def _first_fit(lengths: Sequence[int], bin_length: int) -> np.ndarray:
    """Each sequence's first slot, when the longest go first, each into the first bin that has room."""
    used = np.zeros(len(lengths), dtype=np.int64)
    first_slots = np.zeros(len(lengths), dtype=np.int64)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        chosen = np.argmax(used <= bin_length - lengths[index])
        first_slots[index] = chosen * bin_length + used[chosen]
        used[chosen] += lengths[index]
    return first_slots
