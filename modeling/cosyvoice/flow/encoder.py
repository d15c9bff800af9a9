"""CosyVoice2's token encoder: a Transformer with relative positions, first at token rate and then at frame rate."""

import math

import torch
from torch import nn

from modeling.cosyvoice.flow.config import FRAMES_PER_TOKEN, FlowConfig
from modeling.cosyvoice.flow.layers import CausalConv, Lookahead, into_heads, joined_heads, padded_heads
from modeling.cosyvoice.flow.rows import Rows
from modeling.recomputing import Block
from modeling.relative_attention import RelativeAttentionWeights


def distance_features(distances: torch.Tensor, width: int) -> torch.Tensor:
    """From [distances] to [distances, width], with sines and cosines in turn."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, device=distances.device) / width)
    angles = distances[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def by_key(by_distance: torch.Tensor, keys: int) -> torch.Tensor:
    """From [..., queries, distances] to [..., queries, keys].

    The distances fall from `keys - 1` to `-queries`, so each query finds its first key one column further left than
    the query before it. Reading the flattened scores in lines that are one shorter does that without an index.
    """
    queries, distances = by_distance.shape[-2:]
    first = queries - 1
    flat = by_distance.flatten(-2)[..., first : first + queries * (distances - 1)]
    return flat.unflatten(-1, (queries, distances - 1))[..., :keys]


class RelativeAttention(RelativeAttentionWeights):
    """Transformer-XL's attention: one score for the key's content, and one for its distance from the query."""

    def forward(self, hidden: torch.Tensor, rows: Rows) -> torch.Tensor:
        projected = (self.linear_q(hidden), self.linear_k(hidden), self.linear_v(hidden))
        query, key, value = padded_heads(self, *projected, self.heads, rows)
        queries, head_width = query.shape[2:]
        keys = key.shape[2]
        dropout = self.dropout if self.training else 0.0

        distances = torch.arange(keys - 1, -queries - 1, -1, device=hidden.device)
        features = nn.functional.dropout(distance_features(distances, hidden.shape[-1]), dropout)
        distance_keys = into_heads(self.linear_pos(features.to(hidden.dtype))[None], self.heads)
        distance_query = (query + self.pos_bias_v[:, None]) / math.sqrt(head_width)
        distance_scores = by_key(distance_query @ distance_keys.mT, keys)  # [rows, heads, queries, keys]
        bias = distance_scores + rows.mask_among(keys)

        content_query = (query + self.pos_bias_u[:, None]).to(value.dtype)
        attended = nn.functional.scaled_dot_product_attention(content_query, key, value, bias, dropout)
        return self.linear_out(joined_heads(attended, rows))


class EncoderBlock(Block):
    def __init__(self, config: FlowConfig, dropout: float) -> None:
        super().__init__()
        width = config.token_width
        self.norm_mha = nn.LayerNorm(width, eps=1e-12)
        self.self_attn = RelativeAttention(width, config.encoder_heads, dropout)
        self.norm_ff = nn.LayerNorm(width, eps=1e-12)
        inner = config.encoder_feed_forward
        self.feed_forward = nn.ModuleDict({"w_1": nn.Linear(width, inner), "w_2": nn.Linear(inner, width)})
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: torch.Tensor, rows: Rows) -> torch.Tensor:
        hidden = hidden + self.dropout(self.self_attn(self.norm_mha(hidden), rows))
        inner = nn.functional.silu(self.feed_forward["w_1"](self.norm_ff(hidden)))
        return hidden + self.dropout(self.feed_forward["w_2"](self.dropout(inner)))


class ScaledInput(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.out = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Dropout(dropout))
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.dropout(self.out(hidden) * math.sqrt(hidden.shape[-1]))


class Encoder(nn.Module):
    def __init__(self, config: FlowConfig, dropout: float) -> None:
        super().__init__()
        width = config.token_width
        self.embed = ScaledInput(width, dropout)
        self.pre_lookahead_layer = Lookahead(width, config.lookahead_width)
        self.encoders = nn.ModuleList(EncoderBlock(config, dropout) for _ in range(config.encoder_blocks))
        self.up_layer = nn.ModuleDict({"conv": CausalConv(width, width, 2 * FRAMES_PER_TOKEN + 1)})
        self.up_embed = ScaledInput(width, dropout)
        self.up_encoders = nn.ModuleList(EncoderBlock(config, dropout) for _ in range(config.upsampled_blocks))
        self.after_norm = nn.LayerNorm(width)

    def forward(
        self, embedded: torch.Tensor, tokens: Rows, frames: Rows, following: torch.Tensor | None
    ) -> torch.Tensor:
        """From [tokens, width] to [frames, width]."""
        if following is not None:
            following = self.embed(following)
        hidden = self.pre_lookahead_layer(self.embed(embedded), tokens, following)
        for block in self.encoders:
            hidden = block(hidden, tokens)

        hidden = self.up_layer["conv"](hidden.repeat_interleave(FRAMES_PER_TOKEN, dim=0), frames)
        hidden = self.up_embed(hidden)
        for block in self.up_encoders:
            hidden = block(hidden, frames)
        return self.after_norm(hidden)
