"""HiFT's convolutions. Each takes and gives [rows, channels, time]."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from modeling.recomputing import Block


class PaddedConv(nn.Conv1d):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, zeros: tuple[int, int], stride: int = 1, dilation: int = 1
    ) -> None:
        """`zeros` are put before and after the input."""
        both_sides = min(zeros)  # The kernel adds these itself, without a copy.
        super().__init__(inputs, outputs, kernel, stride, both_sides, dilation)
        self.further_zeros = (zeros[0] - both_sides, zeros[1] - both_sides)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if any(self.further_zeros):
            hidden = nn.functional.pad(hidden, self.further_zeros)
        return super().forward(hidden)


def same_length_conv(inputs: int, outputs: int, kernel: int, causal: bool, dilation: int = 1) -> nn.Module:
    reach = dilation * (kernel - 1)
    zeros = (reach, 0) if causal else (reach // 2, reach // 2)
    return weight_norm(PaddedConv(inputs, outputs, kernel, zeros, dilation=dilation))


def looking_ahead_conv(inputs: int, outputs: int, frames_ahead: int) -> nn.Module:
    return weight_norm(PaddedConv(inputs, outputs, frames_ahead + 1, (0, frames_ahead)))


class RepeatingConv(PaddedConv):
    """Upsamples without looking ahead, which a transposed convolution would do."""

    def __init__(self, inputs: int, outputs: int, kernel: int, rate: int) -> None:
        super().__init__(inputs, outputs, kernel, (kernel - 1, 0))
        self.rate = rate

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().forward(hidden.repeat_interleave(self.rate, dim=-1))


class Snake(nn.Module):
    """An activation with a periodic part, which suits waves."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(channels))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        alpha = self.alpha[:, None]
        return hidden + torch.sin(alpha * hidden).square() / (alpha + 1e-9)


class SnakeBlock(Block):
    def __init__(self, channels: int, kernel: int, dilations: Sequence[int], causal: bool) -> None:
        super().__init__()
        self.convs1 = nn.ModuleList(same_length_conv(channels, channels, kernel, causal, each) for each in dilations)
        self.convs2 = nn.ModuleList(same_length_conv(channels, channels, kernel, causal) for _ in dilations)
        self.activations1 = nn.ModuleList(Snake(channels) for _ in dilations)
        self.activations2 = nn.ModuleList(Snake(channels) for _ in dilations)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        layers = zip(self.activations1, self.convs1, self.activations2, self.convs2, strict=True)
        for snake1, conv1, snake2, conv2 in layers:
            hidden = hidden + conv2(snake2(conv1(snake1(hidden))))
        return hidden
