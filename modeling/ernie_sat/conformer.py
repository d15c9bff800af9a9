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
from modeling.relative_attention import RelativeAttentionWeights


def position_table(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """Reversed sinusoidal position embeddings, [rows, width]. Row i encodes position 4999 - i."""
    positions = MAX_POSITIONS - 1 - torch.arange(rows, dtype=torch.float32, device=device)
    even_channels = torch.arange(0, width, 2, dtype=torch.float32, device=device)
    frequencies = torch.exp(even_channels * -(math.log(10000) / width))
    angles = positions[:, None] * frequencies  # [rows, width / 2]
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def shift_sources(bins: Bins) -> torch.Tensor:
    """ESPnet's legacy `rel_shift`, for all sequences at once, as [bins, length * length] indices into a bin's scores.

    In a sequence of n, score (i, j) comes from (i, n - 1 - i + j) for j <= i, and from (i + 1, j - i - 2) for
    j > i + 1. The caller puts in the zero at j = i + 1. That score, and those between sequences, point at themselves.
    """
    length = bins.starts.shape[1]
    keys = torch.arange(length, device=bins.starts.device)  # [length]
    queries = keys[:, None]  # [length, 1]

    # How far each score's source lies from the score itself, in the flattened [length, length].
    move_for_earlier_key = bins.ends[..., None] - 1 - queries  # [bins, length, 1]
    move_for_later_key = length + bins.starts[..., None] - 2 - queries
    moves = torch.where(keys <= queries, move_for_earlier_key, move_for_later_key)  # [bins, length, length]
    stays = ~bins.same_sequence() | (keys == queries + 1)
    moves.masked_fill_(stays, 0)

    sources = moves.add_(queries * length + keys)
    return sources.flatten(1)


@dataclass
class Context:
    """What all blocks of a stack share. They read only its tensors, so that one compiled graph fits every batch."""

    sequences: Sequences
    table: torch.Tensor
    """Position embeddings, [rows, width]."""
    table_heads: list[tuple[int, ...]]
    """For each sequence, the lengths of its parts: its frames and its phones in the encoder, or all of it after that.

    Positions start anew in each part, so a part of length n takes the first n rows of the table.
    """
    visible: torch.Tensor | None
    """[positions]: False where a position is padding, which no query reads. None if there is no padding."""

    bins: Bins = field(init=False)
    table_rows: torch.Tensor = field(init=False)
    """[bins, length]: each slot's row of the table."""
    shift_sources: torch.Tensor = field(init=False)
    """[bins, length * length]: where each shifted score comes from."""
    is_next: torch.Tensor = field(init=False)
    """[length, length]: whether the key comes right after the query."""
    is_hidden: torch.Tensor = field(init=False)
    """[bins, 1, length, length]: whether the query must not read the key."""

    def __post_init__(self) -> None:
        device = self.sequences.device
        # The compiler makes a graph of its own for a size of 1, which would stall a training midway.
        fewest_bins = 2 if torch.is_grad_enabled() else 1
        self.bins = Bins.of(self.sequences.lengths, device, fewest=fewest_bins)

        part_lengths = [length for parts in self.table_heads for length in parts]
        self.table_rows = self.bins.fill(to_device(offsets_within(part_lengths), device))
        self.shift_sources = shift_sources(self.bins)
        slots = torch.arange(self.table_rows.shape[1], device=device)
        self.is_next = slots == slots[:, None] + 1

        may_read = self.bins.same_sequence()
        if self.visible is not None:
            may_read &= self.bins.fill(self.visible)[:, None]
        self.is_hidden = ~may_read[:, None]


class RelativeAttention(RelativeAttentionWeights):
    """Transformer-XL's attention (https://arxiv.org/abs/1901.02860, section 3.3), as ESPnet's legacy class has it."""

    def forward(self, states: torch.Tensor, context: Context) -> torch.Tensor:
        """From [positions, width] to the same shape. Each position attends within its own sequence."""
        bins = context.bins
        qkv = torch.cat([self.linear_q(states), self.linear_k(states), self.linear_v(states)], dim=1)
        qkv = bins.fill(qkv)  # [bins, length, 3 * width]
        query, key, value = map(self._split_heads, qkv.chunk(3, dim=2))  # Each is [bins, heads, length, head size].
        pos_emb = nn.functional.embedding(context.table_rows, self.linear_pos(context.table))  # [bins, length, width]
        pos_key = self._split_heads(pos_emb)

        # The paper's terms (a) and (c) score a key's content, and (b) and (d) its position.
        scale = query.shape[-1] ** -0.5
        q_with_bias_u = ((query + self.pos_bias_u[:, None]) * scale).to(key.dtype)
        q_with_bias_v = ((query + self.pos_bias_v[:, None]) * scale).to(key.dtype)
        matrix_ac = q_with_bias_u @ key.mT  # [bins, heads, length, length]
        matrix_bd = q_with_bias_v @ pos_key.mT
        matrix_bd = self._rel_shift(matrix_bd, context)
        scores = matrix_ac.float() + matrix_bd

        # The fill is finite, since an empty slot may see no key at all.
        scores = scores.masked_fill(context.is_hidden, torch.finfo(scores.dtype).min)
        weights = scores.softmax(dim=-1).to(value.dtype)
        weights = nn.functional.dropout(weights, self.dropout, self.training)
        attended = (weights @ value).transpose(1, 2).flatten(2)  # [bins, length, width]
        return self.linear_out(bins.unpack(attended))

    def _rel_shift(self, scores: torch.Tensor, context: Context) -> torch.Tensor:
        """Turns scores by table row into scores by key, within each sequence of [bins, heads, length, length]."""
        sources = context.shift_sources[:, None].expand(-1, self.heads, -1)  # [bins, heads, length * length]
        shifted = scores.flatten(2).gather(2, sources).view_as(scores)
        return shifted.masked_fill(context.is_next, 0)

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
        hidden = self.w_1(states, sequences).relu()  # [positions, feed-forward size]
        return self.w_2(self.dropout(hidden), sequences)


class ConvolutionModule(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.pointwise_conv1 = Convolution(width, 2 * width, 1)
        self.depthwise_conv = Convolution(width, width, kernel, groups=width)
        self.norm = BatchNorm(width)
        self.pointwise_conv2 = Convolution(width, width, 1)

    def forward(self, states: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        gated = nn.functional.glu(self.pointwise_conv1(states, sequences))  # [positions, width]
        mixed = self.depthwise_conv(gated, sequences)
        activated = nn.functional.silu(self.norm(mixed))
        return self.pointwise_conv2(activated, sequences)


class Block(nn.Module):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__()
        self.feed_forward_macaron = FeedForward(width, stack)
        self.self_attn = RelativeAttention(width, stack.heads, stack.attention_dropout)
        self.conv_module = ConvolutionModule(width, stack.convolution_kernel)
        self.feed_forward = FeedForward(width, stack)
        self.norm_ff_macaron = nn.LayerNorm(width)
        self.norm_mha = nn.LayerNorm(width)
        self.norm_conv = nn.LayerNorm(width)
        self.norm_ff = nn.LayerNorm(width)
        self.norm_final = nn.LayerNorm(width)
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
        """Upstream's positional encoding only scales its input, since positions enter in the attention."""
        return self.positional_dropout(embedded * math.sqrt(embedded.shape[1]))

    def forward(
        self, states: torch.Tensor, table_heads: list[tuple[int, ...]], visible: torch.Tensor | None
    ) -> torch.Tensor:
        """From [positions, width] to the same shape. `Context` explains the other arguments."""
        sequences = Sequences([sum(part_lengths) for part_lengths in table_heads], states.device)
        # All blocks have the same kernels, so the first one's indices serve them all.
        for module in self.encoders[:1].modules():
            if isinstance(module, Convolution):
                module.prepare(sequences)
        table = position_table(max(sequences.lengths), states.shape[1], states.device).to(states.dtype)
        context = Context(sequences, self.positional_dropout(table), table_heads, visible)
        recomputes = self.recompute and self.training
        for block in self.encoders:
            states = recomputed(block, states, context) if recomputes else block(states, context)
        return self.after_norm(states)
