"""Conformer blocks with upstream's legacy relative attention, under upstream's tensor names."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from modeling.batch_norm import BatchNorm, recomputed
from modeling.ernie_sat.config import MAX_POSITIONS, Stack
from modeling.ernie_sat.sequences import Convolution, Sequences


def position_table(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """The head of a table that counts down."""
    positions = MAX_POSITIONS - 1 - torch.arange(rows, dtype=torch.float32, device=device)
    rates = torch.exp(torch.arange(0, width, 2, dtype=torch.float32, device=device) * -(math.log(10000) / width))
    angles = positions[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def legacy_shift(scores: torch.Tensor) -> torch.Tensor:
    """Puts a zero before each row of [..., n, n], and reads on from the n-th number in rows of n."""
    size = scores.shape[-1]
    return nn.functional.pad(scores, (1, 0)).flatten(-2)[..., size:].unflatten(-1, (size, size))


@dataclass
class Context:
    sequences: Sequences
    table: torch.Tensor
    table_heads: list[tuple[int, ...]]
    """A sequence's positions are heads of the table of these lengths, one after the other."""
    visible: torch.Tensor | None
    """False where a position is padding, which no query reads."""


class RelativeAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (nn.Linear(width, width) for _ in range(4))
        self.linear_pos = nn.Linear(width, width, bias=False)
        self.pos_bias_u, self.pos_bias_v = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, width // heads))) for _ in range(2)
        )

    def forward(self, states: torch.Tensor, context: Context) -> torch.Tensor:
        query, key, value, table = (
            projected.unflatten(1, (self.heads, -1)).transpose(0, 1)  # [heads, positions, head size]
            for projected in (
                self.linear_q(states),
                self.linear_k(states),
                self.linear_v(states),
                self.linear_pos(context.table),
            )
        )
        for_content = query + self.pos_bias_u[:, None]
        for_position = (query + self.pos_bias_v[:, None]) / math.sqrt(query.shape[-1])
        lengths = context.sequences.lengths
        parts = (tensor.split(lengths, dim=1) for tensor in (for_position, for_content, key, value))
        visible = [None] * len(lengths) if context.visible is None else context.visible.split(lengths)
        dropout, attended = self.dropout if self.training else 0.0, []
        for heads, keys_seen, asking, queries, keys, values in zip(context.table_heads, visible, *parts, strict=True):
            bias = legacy_shift(asking @ torch.cat([table[:, :rows] for rows in heads], dim=1).mT)
            if keys_seen is not None:
                bias = bias.masked_fill(~keys_seen, -math.inf)
            result = nn.functional.scaled_dot_product_attention(queries[None], keys[None], values[None], bias, dropout)
            attended.append(result[0].transpose(0, 1))
        return self.linear_out(torch.cat(attended).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__()
        self.w_1 = Convolution(width, stack.feed_forward_size, stack.feed_forward_kernel)
        self.w_2 = Convolution(stack.feed_forward_size, width, stack.feed_forward_kernel)
        self.dropout = nn.Dropout(stack.dropout)

    def forward(self, states: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        return self.w_2(self.dropout(self.w_1(states, sequences).relu()), sequences)


class ConvolutionModule(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.pointwise_conv1 = Convolution(width, 2 * width, 1)
        self.depthwise_conv = Convolution(width, width, kernel, groups=width)
        self.norm = BatchNorm(width)
        self.pointwise_conv2 = Convolution(width, width, 1)

    def forward(self, states: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        mixed = self.depthwise_conv(nn.functional.glu(self.pointwise_conv1(states, sequences)), sequences)
        return self.pointwise_conv2(nn.functional.silu(self.norm(mixed)), sequences)


class Block(nn.Module):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__()
        self.feed_forward_macaron = FeedForward(width, stack)
        self.self_attn = RelativeAttention(width, stack.heads, stack.attention_dropout)
        self.conv_module = ConvolutionModule(width, stack.convolution_kernel)
        self.feed_forward = FeedForward(width, stack)
        self.norm_ff_macaron, self.norm_mha, self.norm_conv, self.norm_ff, self.norm_final = (
            nn.LayerNorm(width) for _ in range(5)
        )
        self.dropout = nn.Dropout(stack.dropout)

    def forward(self, states: torch.Tensor, context: Context) -> torch.Tensor:
        sequences = context.sequences
        states = states + 0.5 * self.dropout(self.feed_forward_macaron(self.norm_ff_macaron(states), sequences))
        states = states + self.dropout(self.self_attn(self.norm_mha(states), context))
        states = states + self.dropout(self.conv_module(self.norm_conv(states), sequences))
        states = states + 0.5 * self.dropout(self.feed_forward(self.norm_ff(states), sequences))
        return self.norm_final(states)


class Conformer(nn.Module):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(Block(width, stack) for _ in range(stack.blocks))
        self.after_norm = nn.LayerNorm(width)
        self.positional_dropout = nn.Dropout(stack.positional_dropout)
        self.recompute = False

    def scaled(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.positional_dropout(embedded * math.sqrt(embedded.shape[1]))

    def forward(
        self, states: torch.Tensor, table_heads: list[tuple[int, ...]], visible: torch.Tensor | None
    ) -> torch.Tensor:
        table = position_table(max(map(max, table_heads)), states.shape[1], states.device).to(states.dtype)
        sequences = Sequences(list(map(sum, table_heads)), states.device)
        context = Context(sequences, self.positional_dropout(table), table_heads, visible)
        for block in self.encoders:
            states = recomputed(block, states, context) if self.recompute and self.training else block(states, context)
        return self.after_norm(states)
