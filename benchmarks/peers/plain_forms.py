"""Runs one of our scripts with its model computed the plain way: the same weights, data and loop, but no shortcuts.

It is never compiled, like the trainers that it stands for.

python benchmarks/peers/plain_forms.py scripts/train_graphdoc.py FLAGS
"""

import math
import runpy
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.swin_transformer import ShiftedWindowAttention, SwinTransformerBlock
from torchvision.ops import FrozenBatchNorm2d, roi_align

from modeling.ernie_sat.conformer import Conformer, RelativeAttention, position_table
from modeling.ernie_sat.model import ErnieSat
from modeling.ernie_sat.sequences import Convolution, Sequences
from modeling.graphdoc import layers
from modeling.graphdoc.graph import Edges
from modeling.graphdoc.model import Encoder
from modeling.image_backbone import FrozenNorm, ImageBackbone, Smoothing
from modeling.linenet import verifier
from modeling.linenet.losses import candidate_losses, heatmap_loss, offset_loss
from modeling.linenet.maps import points_along
from modeling.linenet.model import LineNet, Prediction
from modeling.linenet.sampler import sample_batch
from modeling.window_attention import SwinBlock, WindowAttention

_ernie_sat_forward = ErnieSat.forward
_pyramid = ImageBackbone.forward


def padded_forward(self: ErnieSat, batch: dict[str, Any]) -> tuple[list[torch.Tensor], torch.Tensor]:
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
    device = batch["speech"].device
    mels, phone_states = _ernie_sat_forward(self, {**padded, "visible": torch.cat(real, 1).flatten().to(device)})
    real_frames, real_phones = (is_real.flatten().nonzero()[:, 0].to(device) for is_real in real)
    return [mel[real_frames] for mel in mels], phone_states[real_phones]


def padded_stack(
    self: Conformer, states: torch.Tensor, table_heads: list[tuple[int, ...]], visible: torch.Tensor
) -> torch.Tensor:
    """All rows have one length, so they share their position embeddings."""
    table = torch.cat([position_table(rows, states.shape[1], states.device) for rows in table_heads[0]])
    context = SimpleNamespace(
        sequences=Sequences([len(table)] * len(table_heads), states.device),
        table=self.positional_dropout(table.to(states.dtype)),
        visible=visible.view(len(table_heads), -1),
    )
    for block in self.encoders:
        states = block(states, context)
    return self.after_norm(states)


def padded_attention(self: RelativeAttention, states: torch.Tensor, context: Any) -> torch.Tensor:
    rows, length = context.visible.shape
    query, key, value = (
        linear(states).view(rows, length, self.heads, -1).transpose(1, 2)
        for linear in (self.linear_q, self.linear_k, self.linear_v)
    )
    position_key = self.linear_pos(context.table).view(length, self.heads, -1).transpose(0, 1)
    content_scores = (query + self.pos_bias_u[:, None]) @ key.mT
    position_scores = legacy_shift((query + self.pos_bias_v[:, None]) @ position_key.mT)
    scores = (content_scores + position_scores) / math.sqrt(query.shape[-1])
    weights = scores.masked_fill(~context.visible[:, None, None], -math.inf).softmax(-1)
    attended = nn.functional.dropout(weights, self.dropout, self.training) @ value
    return self.linear_out(attended.transpose(1, 2).reshape(rows * length, -1))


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


def losses_image_by_image(self: LineNet, batch: dict[str, Any], prediction: Any = None) -> dict[str, torch.Tensor]:
    """L-CNN samples each image in turn, and verifies only its real candidates."""
    prediction = prediction or self(batch["images"])
    maps = prediction.stacked_maps()
    candidates = []
    labels = []
    for index in range(len(batch["images"])):
        truth = {name: values[index : index + 1] for name, values in batch["padded_truths"].items()}
        junctions, offsets, lines = (part[index : index + 1] for part in maps)
        sample = sample_batch(junctions, offsets, lines, truth, self.config)
        candidates.append(sample.segments[sample.is_real])
        labels.append(sample.is_true[sample.is_real])
    logits = self.verifier(prediction.line_features, candidates).split([len(of_image) for of_image in labels])
    sums = map_losses(prediction, batch) | verifier_losses(logits, tuple(labels))
    return sums | self.boxes(prediction.levels, batch) if self.boxes else sums


def _replace(owner: object, name: str, plain: object) -> None:
    assert hasattr(owner, name)
    setattr(owner, name, plain)


if __name__ == "__main__":
    _replace(ErnieSat, "forward", padded_forward)
    _replace(Conformer, "forward", padded_stack)
    _replace(RelativeAttention, "forward", padded_attention)
    _replace(Convolution, "forward", batched_convolution)
    _replace(ImageBackbone, "forward", whole_pyramid)
    _replace(FrozenNorm, "forward", FrozenBatchNorm2d.forward)
    _replace(SwinBlock, "layout_for", lambda block, states: None)
    _replace(SwinBlock, "forward", lambda block, states, layout: SwinTransformerBlock.forward(block, states))
    _replace(WindowAttention, "forward", ShiftedWindowAttention.forward)
    _replace(Encoder, "forward", dense_encoder)
    _replace(verifier, "pool_lines", gathered_lines)
    _replace(LineNet, "losses", losses_image_by_image)
    sys.argv = [*sys.argv[1:], "--torch_compile", "false"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def legacy_shift(scores: torch.Tensor) -> torch.Tensor:
    """ESPnet's legacy `rel_shift`, which turns scores by table row into scores by key, for one sequence.

    It puts a zero before each row of [..., n, n], drops the first n numbers, and cuts the rest into rows of n again.
    """
    size = scores.shape[-1]
    padded = nn.functional.pad(scores, (1, 0))  # [..., n, n + 1]
    return padded.flatten(-2)[..., size:].unflatten(-1, (size, size))


def verifier_losses(logits: tuple[torch.Tensor, ...], labels: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
    """Gives `candidate_losses` from one unpadded tensor for each image."""
    padded_logits = pad_sequence(list(logits), batch_first=True)
    is_true = pad_sequence(list(labels), batch_first=True)
    is_real = pad_sequence([torch.ones_like(row) for row in labels], batch_first=True)
    return candidate_losses(padded_logits, is_true, is_real)


def map_losses(prediction: Prediction, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Gives the losses of the three heads."""
    return {
        "jmap_loss": heatmap_loss(prediction.junction_logits, batch["junction_maps"]),
        "lmap_loss": heatmap_loss(prediction.line_logits, batch["line_maps"]),
        "joff_loss": offset_loss(prediction.offsets, batch["offsets"], batch["junction_maps"]),
    }
