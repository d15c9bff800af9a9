"""The layers that both flow models use. Each takes and gives [positions, channels]."""

from collections.abc import Callable

import torch
from torch import nn

from modeling.cosyvoice.flow.config import LOOKAHEAD_TOKENS
from modeling.cosyvoice.flow.rows import Rows


class CausalConv(nn.Conv1d):
    def forward(self, hidden: torch.Tensor, rows: Rows) -> torch.Tensor:  # type: ignore[override]
        reach = self.kernel_size[0] - 1
        padded = rows.pad(hidden)
        if rows.cache:
            padded = rows.cache.before_convolution(self, padded, reach)
        else:
            padded = nn.functional.pad(padded, (0, 0, reach, 0))
        return rows.pack(super().forward(padded.mT).mT)


class PointwiseConv(nn.Conv1d):
    """A linear layer, whose weight the official files store as a convolution's."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, kernel_size=1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(hidden, self.weight[..., 0], self.bias)


class Lookahead(nn.Module):
    """The only layer through which a token sees beyond its chunk."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(width, inner_width, LOOKAHEAD_TOKENS + 1)
        self.conv2 = CausalConv(inner_width, width, 3)

    def forward(self, hidden: torch.Tensor, rows: Rows, following: torch.Tensor | None) -> torch.Tensor:
        """`following` is [3, channels]: the next tokens of a stream that goes on. A row that ends sees zeros."""
        if following is None:
            padded = nn.functional.pad(rows.pad(hidden), (0, 0, 0, LOOKAHEAD_TOKENS))
        else:
            padded = torch.cat([hidden, following])[None]
        ahead = nn.functional.leaky_relu(rows.pack(self.conv1(padded.mT).mT))
        return hidden + self.conv2(ahead, rows)


def into_heads(padded: torch.Tensor, heads: int) -> torch.Tensor:
    """From [rows, positions, channels] to [rows, heads, positions, head width]."""
    return padded.unflatten(-1, (heads, -1)).transpose(1, 2)


def padded_heads(
    layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: int, rows: Rows
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives each as [rows, heads, positions, head width]. In a stream, the keys and values include the cached ones."""
    keys_and_values = rows.pad(torch.cat([key, value], dim=-1))
    if rows.cache:
        keys_and_values = rows.cache.before_attention(layer, keys_and_values)
    key, value = keys_and_values.chunk(2, dim=-1)
    return into_heads(rows.pad(query), heads), into_heads(key, heads), into_heads(value, heads)


def joined_heads(attended: torch.Tensor, rows: Rows) -> torch.Tensor:
    """From [rows, heads, longest, head width] to [positions, channels]."""
    return rows.pack(attended.transpose(1, 2).flatten(2))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, heads * head_width, bias=bias)
        self.to_k = nn.Linear(width, heads * head_width, bias=bias)
        self.to_v = nn.Linear(width, heads * head_width, bias=bias)
        self.to_out = nn.Sequential(nn.Linear(heads * head_width, width))

    def forward(
        self, hidden: torch.Tensor, rows: Rows, rotate: Callable[[torch.Tensor, int], torch.Tensor] | None = None
    ) -> torch.Tensor:
        """`rotate` gets queries or keys, and the place of the first of them."""
        projected = (self.to_q(hidden), self.to_k(hidden), self.to_v(hidden))
        query, key, value = padded_heads(self, *projected, self.heads, rows)
        if rotate:
            query = rotate(query, key.shape[2] - query.shape[2])
            key = rotate(key, 0)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, rows.mask_among(key.shape[2]))
        return self.to_out(joined_heads(attended, rows))


def time_features(time: torch.Tensor, width: int) -> torch.Tensor:
    """From [rows] in [0, 1] to [rows, width]: sines, then cosines."""
    half = width // 2
    frequencies = 10000 ** (-torch.arange(half, device=time.device) / (half - 1))
    angles = 1000 * time.float()[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
