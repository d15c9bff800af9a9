"""Swin's attention, with torchvision's weights and result. Its projections skip the padding that fills up windows."""

from functools import lru_cache

import torch
from torch import nn
from torchvision.models.swin_transformer import ShiftedWindowAttention


class WindowAttention(ShiftedWindowAttention):
    def forward(self, states: torch.Tensor) -> torch.Tensor:
        images, rows, columns, width = states.shape
        members, places, barrier = _windows(rows, columns, self.window_size[0], self.shift_size[0], states.device)
        # One more position of zeros stands for all the padding.
        projected = self.qkv(nn.functional.pad(states.flatten(1, 2), (0, 0, 0, 1))).index_select(1, members.flatten())
        query, key, value = (
            projected.view(images, *members.shape, 3, self.num_heads, -1).permute(3, 0, 1, 4, 2, 5).contiguous()
        )
        scores = (query @ key.mT).mul_(query.shape[-1] ** -0.5).add_(self.get_relative_position_bias() + barrier)
        attended = (scores.softmax(-1) @ value).transpose(2, 3).reshape(images, -1, width)
        return self.proj(attended.index_select(1, places)).view_as(states)


@lru_cache(maxsize=64)
def _windows(rows: int, columns: int, size: int, shift: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Each window's positions, each position's place among them, and a penalty between parts that only wrap around."""
    lengths = [length + -length % size for length in (rows, columns)]
    y, x = torch.meshgrid(*(torch.arange(length) + shift * (length > size) for length in lengths), indexing="ij")
    part, y, x = 2 * (y // lengths[0]) + x // lengths[1], y % lengths[0], x % lengths[1]
    positions = torch.where((y < rows) & (x < columns), y * columns + x, rows * columns)
    members, parts = (
        grid.view(-1, size, lengths[1] // size, size).transpose(1, 2).reshape(-1, size * size)
        for grid in (positions, part)
    )
    barrier = -100.0 * (parts[:, None, :, None] != parts[:, None, None, :]) if shift else torch.zeros(())
    return members.to(device), members.flatten().argsort()[: rows * columns].to(device), barrier.to(device)
