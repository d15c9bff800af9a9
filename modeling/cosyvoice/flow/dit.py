"""CosyVoice3's estimator of the velocity: a diffusion transformer (DiT), in which time scales and gates each block."""

from functools import partial

import torch
from torch import nn

from modeling.cosyvoice.flow.config import MEL_BINS, FlowConfig
from modeling.cosyvoice.flow.layers import Attention, CausalConv, time_features
from modeling.cosyvoice.flow.rows import Rows
from modeling.recomputing import Block

_POSITION_GROUPS = 16
_TIME_FEATURES = 256


def rotate_first_head(frequencies: torch.Tensor, heads: torch.Tensor, first_place: int) -> torch.Tensor:
    """Rotary positions for [rows, heads, positions, head width]. The official weights expect them on one head only."""
    places = torch.arange(first_place, first_place + heads.shape[2], device=heads.device)
    angles = places[:, None] * frequencies.float()  # [positions, head width / 2]
    even, odd = heads[:, :1].float().unflatten(-1, (-1, 2)).unbind(-1)
    pairs = [even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even * angles.sin()]
    rotated = torch.stack(pairs, dim=-1).flatten(-2)
    return torch.cat([rotated.to(heads.dtype), heads[:, 1:]], dim=1)


def modulated(hidden: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    return nn.functional.layer_norm(hidden, hidden.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Modulation(nn.Module):
    def __init__(self, width: int, parts: int) -> None:
        super().__init__()
        self.parts = parts
        self.linear = nn.Linear(width, parts * width)

    def forward(self, time: torch.Tensor, rows: Rows) -> tuple[torch.Tensor, ...]:
        """From [rows, width] to several [frames, width]."""
        return rows.spread(self.linear(nn.functional.silu(time))).to(time.dtype).chunk(self.parts, dim=-1)


class DiTBlock(Block):
    def __init__(self, config: FlowConfig, dropout: float) -> None:
        super().__init__()
        width = config.width
        inner = config.feed_forward_multiple * width
        self.attn_norm = Modulation(width, parts=6)
        self.attn = Attention(width, config.heads, config.head_width, bias=True)
        self.dropout = nn.Dropout(dropout)
        widen = nn.Sequential(nn.Linear(width, inner), nn.GELU(approximate="tanh"))
        self.ff = nn.ModuleDict({"ff": nn.Sequential(widen, nn.Dropout(dropout), nn.Linear(inner, width))})

    def forward(self, hidden: torch.Tensor, time: torch.Tensor, frequencies: torch.Tensor, rows: Rows) -> torch.Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.attn_norm(time, rows)
        attended = self.attn(modulated(hidden, scale1, shift1), rows, partial(rotate_first_head, frequencies))
        hidden = hidden + gate1 * self.dropout(attended)
        return hidden + gate2 * self.ff["ff"](modulated(hidden, scale2, shift2))


class InputEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(4 * MEL_BINS, width)
        self.conv_pos_embed = nn.ModuleDict(
            {
                name: nn.ModuleList([CausalConv(width, width, 31, groups=_POSITION_GROUPS)])
                for name in ("conv1", "conv2")
            }
        )

    def forward(self, inputs: torch.Tensor, rows: Rows) -> torch.Tensor:
        hidden = self.proj(inputs)
        positions = hidden
        for holder in self.conv_pos_embed.values():
            (convolution,) = holder.children()
            positions = nn.functional.mish(convolution(positions, rows))
        return hidden + positions


class Frequencies(nn.Module):
    inv_freq: torch.Tensor

    def __init__(self, head_width: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 10000 ** (-torch.arange(0, head_width, 2) / head_width))


class DiT(nn.Module):
    def __init__(self, config: FlowConfig, dropout: float) -> None:
        super().__init__()
        width = config.width
        time_mlp = nn.Sequential(nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.time_embed = nn.ModuleDict({"time_mlp": time_mlp})
        self.input_embed = InputEmbedding(width)
        self.rotary_embed = Frequencies(config.head_width)
        self.transformer_blocks = nn.ModuleList(DiTBlock(config, dropout) for _ in range(config.depth))
        self.norm_out = Modulation(width, parts=2)
        self.proj_out = nn.Linear(width, MEL_BINS)

    def forward(
        self,
        noisy: torch.Tensor,
        content: torch.Tensor,
        speaker: torch.Tensor,
        known: torch.Tensor,
        time: torch.Tensor,
        rows: Rows,
    ) -> torch.Tensor:
        """`time` is [rows]. All other tensors are [frames, 80]."""
        time = self.time_embed["time_mlp"](time_features(time, _TIME_FEATURES).to(content.dtype))
        hidden = self.input_embed(torch.cat([noisy, known, content, speaker], dim=-1), rows)
        for block in self.transformer_blocks:
            hidden = block(hidden, time, self.rotary_embed.inv_freq, rows)
        scale, shift = self.norm_out(time, rows)
        return self.proj_out(modulated(hidden, scale, shift))
