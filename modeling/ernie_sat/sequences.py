"""Sequences laid end to end as [positions, channels], and a convolution that keeps them apart."""

from dataclasses import dataclass, field

import torch
from torch import nn

_ROUNDING = 32  # convolution libraries plan anew for each length that they meet


@dataclass
class Sequences:
    lengths: list[int]
    device: torch.device
    _spaced: dict[int, torch.Tensor] = field(default_factory=dict)

    def spaced(self, gap: int) -> tuple[torch.Tensor, int]:
        """Each position's place when `gap` empty ones part the sequences, and the room that this takes."""
        if gap not in self._spaced:
            owner = torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))
            self._spaced[gap] = (torch.arange(len(owner)) + gap * owner).to(self.device, non_blocking=True)
        room = sum(self.lengths) + gap * (len(self.lengths) - 1)
        return self._spaced[gap], room + -room % _ROUNDING


class Convolution(nn.Module):
    """What Conv1d with same padding gives for each sequence alone."""

    def __init__(self, inputs: int, outputs: int, kernel: int, groups: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(outputs, inputs // groups, kernel)))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.groups, self.reach = groups, kernel // 2

    def forward(self, values: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        if self.reach == 0:
            return nn.functional.linear(values, self.weight[..., 0], self.bias)
        places, room = sequences.spaced(self.reach)
        spaced = values.new_zeros(room + 2 * self.reach, values.shape[1]).index_copy_(0, places + self.reach, values)
        if self.groups == 1:  # as one matrix product, which takes half the time of a CPU's convolution
            windows = torch.cat([spaced[tap : tap + room] for tap in range(2 * self.reach + 1)], dim=1)
            result = nn.functional.linear(windows, self.weight.mT.flatten(1), self.bias)
        else:  # as a channels-last picture of one column, so that nothing is transposed in memory
            column = spaced[None, :, None].permute(0, 3, 1, 2)
            result = nn.functional.conv2d(column, self.weight[..., None], self.bias, groups=self.groups)
            result = result.permute(0, 2, 3, 1).reshape(room, -1)
        return result.index_select(0, places)
