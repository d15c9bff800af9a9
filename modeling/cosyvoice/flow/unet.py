"""CosyVoice2's estimator of the velocity: a causal U-Net of one level, which never changes the frame rate.

The numbers in the containers are those of the official file's keys, gaps included.
"""

from typing import cast

import torch
from torch import nn

from modeling.cosyvoice.flow.config import MEL_BINS, FlowConfig
from modeling.cosyvoice.flow.layers import Attention, CausalConv, PointwiseConv, time_features
from modeling.cosyvoice.flow.rows import Rows
from modeling.recomputing import Block

_INPUTS = 4 * MEL_BINS


class ConvUnit(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.block = nn.ModuleDict({"0": CausalConv(inputs, width, 3), "2": nn.LayerNorm(width)})

    def forward(self, hidden: torch.Tensor, rows: Rows) -> torch.Tensor:
        convolution, norm = self.block.values()
        return nn.functional.mish(norm(convolution(hidden, rows)))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.block1 = ConvUnit(inputs, width)
        self.mlp = nn.Sequential(nn.Mish(), nn.Linear(4 * width, width))
        self.block2 = ConvUnit(width, width)
        self.res_conv = PointwiseConv(inputs, width)

    def forward(self, hidden: torch.Tensor, time: torch.Tensor, rows: Rows) -> torch.Tensor:
        inner = self.block1(hidden, rows)
        inner = inner + rows.spread(self.mlp(time)).to(inner.dtype)
        return self.block2(inner, rows) + self.res_conv(hidden)


class GeluProjection(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, outputs)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(self.proj(hidden))


class TransformerBlock(Block):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        width = config.width
        inner = config.feed_forward_multiple * width
        self.norm1 = nn.LayerNorm(width)
        self.attn1 = Attention(width, config.heads, config.head_width, bias=False)
        self.norm3 = nn.LayerNorm(width)
        feed_forward = nn.Sequential(GeluProjection(width, inner), nn.Identity(), nn.Linear(inner, width))
        self.ff = nn.ModuleDict({"net": feed_forward})

    def forward(self, hidden: torch.Tensor, rows: Rows) -> torch.Tensor:
        hidden = hidden + self.attn1(self.norm1(hidden), rows)
        return hidden + self.ff["net"](self.norm3(hidden))


class Stage(nn.ModuleDict):
    """A residual block and Transformer blocks. The first and the last stage end with a convolution."""

    def __init__(self, inputs: int, config: FlowConfig, ends_with_convolution: bool = False) -> None:
        super().__init__()
        self["0"] = ResidualBlock(inputs, config.width)
        self["1"] = nn.ModuleList(TransformerBlock(config) for _ in range(config.blocks_per_stage))
        if ends_with_convolution:
            self["2"] = CausalConv(config.width, config.width, 3)

    def forward(self, hidden: torch.Tensor, time: torch.Tensor, rows: Rows) -> torch.Tensor:
        hidden = self["0"](hidden, time, rows)
        for block in self["1"].children():
            hidden = block(hidden, rows)
        return hidden


class UNet(nn.Module):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        width = config.width
        self.time_mlp = nn.ModuleDict(
            {"linear_1": nn.Linear(_INPUTS, 4 * width), "linear_2": nn.Linear(4 * width, 4 * width)}
        )
        self.down_blocks = nn.ModuleList([Stage(_INPUTS, config, ends_with_convolution=True)])
        self.mid_blocks = nn.ModuleList(Stage(width, config) for _ in range(config.depth))
        self.up_blocks = nn.ModuleList([Stage(2 * width, config, ends_with_convolution=True)])
        self.final_block = ConvUnit(width, width)
        self.final_proj = PointwiseConv(width, MEL_BINS)
        for module in self.modules():
            if isinstance(module, nn.Conv1d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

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
        time = self.time_mlp["linear_1"](time_features(time, _INPUTS).to(content.dtype))
        time = self.time_mlp["linear_2"](nn.functional.silu(time))
        down = cast(Stage, self.down_blocks[0])
        up = cast(Stage, self.up_blocks[0])

        skip = down(torch.cat([noisy, content, speaker, known], dim=-1), time, rows)
        hidden = down["2"](skip, rows)
        for stage in self.mid_blocks:
            hidden = stage(hidden, time, rows)
        hidden = up(torch.cat([hidden, skip], dim=-1), time, rows)
        hidden = up["2"](hidden, rows)
        return self.final_proj(self.final_block(hidden, rows))
