"""Runs one of our scripts with its model computed the plain way: the same weights, data and loop, but no shortcuts.

python benchmarks/peers/plain_forms.py scripts/train_graphdoc.py FLAGS
"""

import math
import runpy
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.swin_transformer import ShiftedWindowAttention
from torchvision.ops import roi_align

from modeling.ernie_sat.model import ErnieSat
from modeling.ernie_sat.sequences import Convolution, Sequences
from modeling.graphdoc import layers
from modeling.graphdoc.graph import Edges
from modeling.graphdoc.model import Encoder
from modeling.image_backbone import ImageBackbone, Smoothing
from modeling.linenet import verifier
from modeling.linenet.maps import points_along
from modeling.window_attention import WindowAttention

_losses, _pyramid = ErnieSat.losses, ImageBackbone.forward


def padded_losses(self: ErnieSat, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    """ERNIE-SAT pads frames and phones to the longest of the batch."""
    padded, real = dict(batch), []
    for counts, names in (
        ("frame_counts", ("speech", "masked_frames", "frame_segments")),
        ("phone_counts", ("phones", "masked_phones", "phone_segments")),
    ):
        sizes = batch[counts]
        padded[counts] = [max(sizes)] * len(sizes)
        padded |= {name: pad_sequence(batch[name].split(sizes), batch_first=True).flatten(0, 1) for name in names}
        real.append(torch.arange(max(sizes)) < torch.tensor(sizes)[:, None])
    return _losses(self, {**padded, "visible": torch.cat(real, 1).flatten().to(batch["speech"].device)})


def batched_convolution(self: Convolution, values: torch.Tensor, sequences: Sequences) -> torch.Tensor:
    rows = values.unflatten(0, (len(sequences.lengths), -1)).mT
    return nn.functional.conv1d(rows, self.weight, self.bias, padding=self.reach, groups=self.groups).mT.flatten(0, 1)


def whole_pyramid(self: ImageBackbone, images: torch.Tensor, boxes: torch.Tensor | None = None) -> list[torch.Tensor]:
    """Channels first, with every level finished, and then RoIAlign."""
    finest, *others = _pyramid(self, images.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1))
    others = [Smoothing.forward(self.output, level) for level in others]
    return [finest if boxes is None else roi_align(finest.float(), boxes.float(), 1, aligned=True).flatten(1), *others]


def dense_encoder(self: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """GraphDoc pads pages to the longest, scores all pairs of nodes and masks them, with a key for each edge."""
    nodes, starts, boxes = batch["whole"].clamp_min(0), batch["global_nodes"], batch["boxes"]
    real, layout, near = batch["whole"] >= 0, self.layout(boxes), batch["near"][nodes]
    local = (near - starts[:, None, None]).clamp_min(0)
    allowed = torch.zeros(*nodes.shape, nodes.shape[1], dtype=torch.bool, device=nodes.device).scatter_(2, local, True)
    allowed[:, 0] = real
    edges = (
        Edges.of(boxes[nodes].flatten(0, 1), near.flatten(0, 1), boxes),
        Edges.of(boxes[starts], batch["whole"], boxes),
    )
    near_keys, whole_keys = (torch.einsum("nkr,hdr->nkhd", each.offsets, self.box_keys()) for each in edges)

    def attention(module: Any, states: torch.Tensor, *context: Any) -> torch.Tensor:
        query, key, value = (part.unflatten(0, nodes.shape) for part in module.project(states))
        scores, visible = torch.einsum("bihd,bjhd->bhij", query, key), real[:, None, None]
        if isinstance(module, layers.GraphAttention):
            second = module.box_query(query.flatten(2)).view_as(query)
            by_edge = (second.flatten(0, 1)[:, None] * near_keys).sum(3).unflatten(0, nodes.shape) * (near >= 0)[
                ..., None
            ]
            bias = torch.zeros_like(scores).scatter_add(
                3, local[:, None].expand(-1, module.heads, -1, -1), by_edge.permute(0, 3, 1, 2).to(scores.dtype)
            )
            bias[:, :, 0] = (second[:, :1] * whole_keys).sum(3).mT
            scores, visible = scores + bias, allowed[:, None]
        weights = (scores.float() / math.sqrt(query.shape[-1])).masked_fill(~visible, -1e8).softmax(3)
        return torch.einsum("bhij,bjhd->bihd", weights, value).flatten(2).flatten(0, 1)

    _replace(layers.PageAttention, "forward", attention)
    _replace(layers.GraphAttention, "forward", attention)
    padded = nodes.flatten()
    states = self.text(
        torch.where(batch["hidden"][:, None], self.mask_vector, batch["sentences"])[padded], layout[padded], None
    )
    visual = self.visual(self.region_features(batch["images"], batch)[padded], layout[padded], None)
    for layer in self.layers:
        states = layer(states, visual, None, None)
    return states[real.flatten()], layout


def gathered_lines(
    features: torch.Tensor, segments: torch.Tensor, images: torch.Tensor, points: int, bins: int
) -> torch.Tensor:
    """L-CNN gathers the four corners of every point, image by image."""
    last, pooled = segments.new_tensor(features.shape[2:0:-1]) - 1, []
    for index, level in enumerate(features.permute(0, 3, 1, 2).contiguous()):
        positions = (points_along(segments[images == index], points) - 0.5).clamp_min(0).minimum(last)
        low, high = positions.long(), (positions + 1).minimum(last).long()
        ends = ((low, 1 - positions % 1), (high, positions % 1))
        corners = [
            level[:, y[..., 1], x[..., 0]] * (along_x[..., 0] * along_y[..., 1])
            for x, along_x in ends
            for y, along_y in ends
        ]
        pooled.append(nn.functional.max_pool1d(sum(corners[1:], corners[0]).transpose(0, 1), points // bins).mT)
    return torch.cat(pooled)


def _replace(owner: object, name: str, plain: object) -> None:
    assert hasattr(owner, name)
    setattr(owner, name, plain)


if __name__ == "__main__":
    _replace(ErnieSat, "losses", padded_losses)
    _replace(Convolution, "forward", batched_convolution)
    _replace(ImageBackbone, "forward", whole_pyramid)
    _replace(WindowAttention, "forward", ShiftedWindowAttention.forward)
    _replace(Encoder, "forward", dense_encoder)
    _replace(verifier, "pool_lines", gathered_lines)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
