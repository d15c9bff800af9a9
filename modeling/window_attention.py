"""Swin's attention, with torchvision's weights and result. Its projections skip the padding that fills up windows."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn
from torchvision.models.swin_transformer import ShiftedWindowAttention, SwinTransformerBlock

from modeling.host_values import to_device


class Windows(NamedTuple):
    members: torch.Tensor
    """[windows, window area]: positions in the flattened map. One past the last stands for all the padding."""
    places: torch.Tensor
    """[positions]: each one's place among the members."""
    barrier: torch.Tensor
    """[windows, 1, window area, window area]: a penalty between parts that meet only because a shift wraps around."""


class WindowAttention(ShiftedWindowAttention):
    def windows_of(self, states: torch.Tensor) -> Windows:
        _, rows, columns, _ = states.shape
        return _windows(rows, columns, self.window_size[0], self.shift_size[0], states.device)

    def forward(self, states: torch.Tensor, windows: Windows | None = None) -> torch.Tensor:
        """`states` is [images, rows, columns, width]."""
        members, places, barrier = windows or self.windows_of(states)
        images, _, _, width = states.shape
        area = self.window_size[0] * self.window_size[1]
        with_padding_row = nn.functional.pad(states.flatten(1, 2), (0, 0, 0, 1))  # [images, positions + 1, width]
        projected = self.qkv(with_padding_row).index_select(1, members.flatten())
        by_head = projected.view(images, -1, area, 3, self.num_heads, width // self.num_heads)
        query, key, value = by_head.permute(3, 0, 1, 4, 2, 5).contiguous()  # [images, windows, heads, area, head size]
        scores = (query @ key.mT).mul_(query.shape[-1] ** -0.5)  # [images, windows, heads, area, area]
        scores = scores.add_(self.get_relative_position_bias() + barrier)
        attended = (scores.softmax(-1) @ value).transpose(2, 3).reshape(images, -1, width)
        return self.proj(attended.index_select(1, places)).view_as(states)


class SwinBlock(SwinTransformerBlock):
    """torchvision's block. The shift and the dropped paths come as tensors, so a stage's blocks share one graph."""

    def layout_for(self, states: torch.Tensor) -> tuple[Windows, torch.Tensor]:
        """The other arguments of `forward`: the windows, and each image's factor for the two residual branches."""
        branch_scales = self.stochastic_depth(states.new_ones(2 * len(states), 1, 1, 1))
        return self.attn.windows_of(states), branch_scales.unflatten(0, (2, -1))

    def forward(self, states: torch.Tensor, layout: tuple[Windows, torch.Tensor] | None = None) -> torch.Tensor:
        windows, branch_scales = layout or self.layout_for(states)
        states = states + branch_scales[0] * self.attn(self.norm1(states), windows)
        return states + branch_scales[1] * self.mlp(self.norm2(states))


@lru_cache(maxsize=64)
def _windows(rows: int, columns: int, size: int, shift: int, device: torch.device) -> Windows:
    y, wraps_in_y = _shifted_axis(rows, size, shift)
    x, wraps_in_x = _shifted_axis(columns, size, shift)
    # These three are [padded rows, padded columns].
    is_inside = (y[:, None] < rows) & (x < columns)
    positions = torch.where(is_inside, y[:, None] * columns + x, rows * columns)
    quadrants = 2 * wraps_in_y[:, None] + wraps_in_x

    members = _partition(positions, size)
    member_quadrants = _partition(quadrants, size)
    is_apart = member_quadrants[:, None, :, None] != member_quadrants[:, None, None, :]
    barrier = torch.where(is_apart, -100.0, 0.0)
    places = members.flatten().argsort()[: rows * columns].clone()
    return Windows(to_device(members, device), to_device(places, device), to_device(barrier, device))


def _shifted_axis(length: int, size: int, shift: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Pads an axis to whole windows and rolls it. Gives each place's old index, and 1 where it wrapped around."""
    padded_length = math.ceil(length / size) * size
    indices = torch.arange(padded_length)
    if padded_length > size:  # a single window is not shifted
        indices = indices + shift
    return indices % padded_length, indices // padded_length


def _partition(grid: torch.Tensor, size: int) -> torch.Tensor:
    """Cuts [rows, columns] into [windows, window area]."""
    windows_per_row = grid.shape[1] // size
    return grid.view(-1, size, windows_per_row, size).transpose(1, 2).reshape(-1, size * size)
