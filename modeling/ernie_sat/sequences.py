"""Sequences laid end to end as [positions, channels], and a convolution that keeps them apart."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from modeling.bins import offsets_within
from modeling.host_values import to_device


@dataclass
class Sequences:
    """Works out each index once, on the host. Compiled code must find it ready: see `Convolution.prepare`."""

    lengths: list[int]
    device: torch.device
    _spaced: dict[int, tuple[torch.Tensor, int]] = field(default_factory=dict)
    _taps: dict[int, torch.Tensor] = field(default_factory=dict)

    def spaced(self, gap: int) -> tuple[torch.Tensor, int]:
        """Each position's place when `gap` empty ones part the sequences, and the room that this takes."""
        if gap not in self._spaced:
            sequence_of_position = np.arange(len(self.lengths)).repeat(self.lengths)
            places = np.arange(sum(self.lengths)) + gap * sequence_of_position
            room = sum(self.lengths) + gap * (len(self.lengths) - 1)
            self._spaced[gap] = (to_device(places, self.device), _round_room(room))
        return self._spaced[gap]

    def taps_inside(self, reach: int) -> torch.Tensor:
        """[positions, 2 * reach + 1, 1]: whether each tap of a kernel falls inside the position's own sequence."""
        if reach not in self._taps:
            tapped = offsets_within(self.lengths)[:, None] + np.arange(-reach, reach + 1)
            inside = (tapped >= 0) & (tapped < np.repeat(self.lengths, self.lengths)[:, None])
            self._taps[reach] = to_device(inside[..., None], self.device)
        return self._taps[reach]


def _round_room(room: int) -> int:
    """cuDNN and oneDNN plan a convolution anew for each length that they meet. This leaves eight in each octave."""
    step = max(2 ** room.bit_length() // 16, 32)
    return room + -room % step


class Convolution(nn.Module):
    """What Conv1d with same padding gives for each sequence alone."""

    def __init__(self, inputs: int, outputs: int, kernel: int, groups: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(outputs, inputs // groups, kernel)))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.groups = groups
        self.reach = kernel // 2

    def prepare(self, sequences: Sequences) -> None:
        """Does the host's part of `forward` ahead of it."""
        if self.reach == 0:
            return
        if self.groups == 1:
            sequences.taps_inside(self.reach)
        else:
            sequences.spaced(self.reach)

    def forward(self, values: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        if self.reach == 0:
            return nn.functional.linear(values, self.weight[..., 0], self.bias)
        if self.groups > 1:
            return self._convolve_spaced(values, sequences)
        # Both forms are one matrix product, which needs no plan for each length. They copy the narrower side.
        outputs, inputs, _ = self.weight.shape
        if inputs <= outputs:
            return self._shift_then_multiply(values, sequences.taps_inside(self.reach))
        return self._multiply_then_shift(values, sequences.taps_inside(self.reach))

    def _shift_then_multiply(self, values: torch.Tensor, inside: torch.Tensor) -> torch.Tensor:
        positions = inside.shape[0]
        padded = nn.functional.pad(values, (0, 0, self.reach, self.reach))
        windows = torch.stack([padded[tap : tap + positions] for tap in range(2 * self.reach + 1)], dim=1)
        return nn.functional.linear((windows * inside).flatten(1), self.weight.mT.flatten(1), self.bias)

    def _multiply_then_shift(self, values: torch.Tensor, inside: torch.Tensor) -> torch.Tensor:
        positions = inside.shape[0]
        products = nn.functional.linear(values, self.weight.permute(2, 0, 1).flatten(0, 1))
        by_tap = nn.functional.pad(products, (0, 0, self.reach, self.reach)).chunk(2 * self.reach + 1, dim=1)
        shifted = torch.stack([part[tap : tap + positions] for tap, part in enumerate(by_tap)], dim=1)
        result = (shifted * inside).sum(1, dtype=shifted.dtype)
        return result if self.bias is None else result + self.bias.to(result.dtype)

    def _convolve_spaced(self, values: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        places, room = sequences.spaced(self.reach)
        spaced = values.new_zeros(room, values.shape[1]).index_copy_(0, places, values)
        # As a channels-last picture of one column, so that nothing is transposed in memory.
        column = spaced[None, :, None].permute(0, 3, 1, 2)
        result = nn.functional.conv2d(
            column, self.weight[..., None], self.bias, padding=(self.reach, 0), groups=self.groups
        )
        return result.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, places)
