"""Conformer blocks with upstream's legacy relative attention, under upstream's tensor names."""

import math
from dataclasses import dataclass, field

import torch
from torch import nn

from modeling.batch_norm import BatchNorm, recomputed
from modeling.bins import Bins, offsets_within
from modeling.ernie_sat.config import MAX_POSITIONS, Stack
from modeling.ernie_sat.sequences import Convolution, Sequences
from modeling.host_values import to_device


def position_table(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """Reversed sinusoidal position embeddings, [rows, width]: row i encodes position 4999 - i."""
    positions = MAX_POSITIONS - 1 - torch.arange(rows, dtype=torch.float32, device=device)
    rates = torch.exp(torch.arange(0, width, 2, dtype=torch.float32, device=device) * -(math.log(10000) / width))
    angles = positions[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def legacy_shift(scores: torch.Tensor) -> torch.Tensor:
    """Puts a zero before each row of [..., n, n], and reads on from the n-th number in rows of n."""
    size = scores.shape[-1]
    return nn.functional.pad(scores, (1, 0)).flatten(-2)[..., size:].unflatten(-1, (size, size))


def shift_sources(bins: Bins) -> torch.Tensor:
    """`legacy_shift` for all the sequences in bins at once, as [bins, length * length] indices into a bin's scores.

    In a sequence of n, score (i, j) comes from (i, n - 1 - i + j) for j <= i, and from (i + 1, j - i - 2) for
    j > i + 1. The caller puts in the zero at j = i + 1. That score, and those between sequences, point at themselves.
    """
    length = bins.starts.shape[1]
    slots = torch.arange(length, device=bins.starts.device)
    queries = slots[:, None]
    backward_move = bins.ends[..., None] - 1 - queries
    forward_move = length + bins.starts[..., None] - 2 - queries
    sources = torch.where(slots <= queries, backward_move, forward_move)
    sources *= bins.same_sequence() & (slots != queries + 1)
    sources += queries * length + slots
    return sources.flatten(1)


@dataclass
class Context:
    """What all blocks of a stack share. They read only its tensors, so that one compiled graph fits every batch."""

    sequences: Sequences
    table: torch.Tensor
    """Position embeddings, [rows, width]."""
    table_heads: list[tuple[int, ...]]
    """For each sequence, the lengths of its parts. Each part takes the table's rows from the first on."""
    visible: torch.Tensor | None
    """False where a position is padding, which no query reads."""

    bins: Bins = field(init=False)
    table_rows: torch.Tensor = field(init=False)
    """[bins, length]: each slot's row of the table."""
    shift_sources: torch.Tensor = field(init=False)
    is_next: torch.Tensor = field(init=False)
    """[length, length]: whether the key comes right after the query."""
    is_hidden: torch.Tensor = field(init=False)
    """[bins, 1, length, length]: whether the query must not read the key."""

    def __post_init__(self) -> None:
        device = self.sequences.device
        # The compiler makes a graph of its own for a size of 1, which would stall a training midway.
        self.bins = Bins.of(self.sequences.lengths, device, fewest=2 if torch.is_grad_enabled() else 1)
        part_lengths = [length for parts in self.table_heads for length in parts]
        self.table_rows = self.bins.fill(to_device(offsets_within(part_lengths), device))
        self.shift_sources = shift_sources(self.bins)
        slots = torch.arange(self.table_rows.shape[1], device=device)
        self.is_next = slots == slots[:, None] + 1
        may_read = self.bins.same_sequence()
        if self.visible is not None:
            may_read &= self.bins.fill(self.visible)[:, None]
        self.is_hidden = ~may_read[:, None]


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
        bins = context.bins
        projected = torch.cat([self.linear_q(states), self.linear_k(states), self.linear_v(states)], dim=1)
        query, key, value = map(self._split_heads, bins.fill(projected).chunk(3, dim=2))
        position_key = self._split_heads(nn.functional.embedding(context.table_rows, self.linear_pos(context.table)))

        scale = query.shape[-1] ** -0.5
        query_with_u = ((query + self.pos_bias_u[:, None]) * scale).to(key.dtype)
        query_with_v = ((query + self.pos_bias_v[:, None]) * scale).to(key.dtype)
        content_scores = query_with_u @ key.mT  # [bins, heads, length, length]
        position_scores = query_with_v @ position_key.mT
        sources = context.shift_sources[:, None].expand(-1, self.heads, -1)
        shifted = position_scores.flatten(2).gather(2, sources).view_as(position_scores)

        scores = content_scores.float() + shifted.masked_fill(context.is_next, 0)
        # The fill is finite, since an empty slot may see no key at all.
        scores = scores.masked_fill(context.is_hidden, torch.finfo(scores.dtype).min)
        weights = nn.functional.dropout(scores.softmax(-1).to(value.dtype), self.dropout, self.training)
        attended = (weights @ value).transpose(1, 2).flatten(2)
        return self.linear_out(bins.empty(attended))

    def _split_heads(self, binned: torch.Tensor) -> torch.Tensor:
        """From [bins, length, width] to [bins, heads, length, head size]."""
        return binned.unflatten(2, (self.heads, -1)).transpose(1, 2)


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
        sequences = Sequences([sum(parts) for parts in table_heads], states.device)
        for module in self.encoders[:1].modules():
            if isinstance(module, Convolution):
                module.prepare(sequences)
        table = position_table(max(sequences.lengths), states.shape[1], states.device).to(states.dtype)
        context = Context(sequences, self.positional_dropout(table), table_heads, visible)
        for block in self.encoders:
            states = recomputed(block, states, context) if self.recompute and self.training else block(states, context)
        return self.after_norm(states)
