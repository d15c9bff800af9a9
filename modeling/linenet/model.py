"""The network, its losses and its detections."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from modeling.image_backbone import ImageBackbone
from modeling.linenet.boxes import BoxBranch
from modeling.linenet.config import LineNetConfig
from modeling.linenet.maps import Junctions, Maps, all_pairs
from modeling.linenet.sampler import sample_candidates
from modeling.linenet.verifier import Verifier

Sums = dict[str, torch.Tensor]


@dataclass
class Prediction:
    """For a batch of images."""

    levels: list[torch.Tensor]
    line_features: torch.Tensor
    junction_logits: torch.Tensor
    line_logits: torch.Tensor
    offsets: torch.Tensor

    def maps(self) -> list[Maps]:
        parts = (self.junction_logits.sigmoid(), self.offsets, self.line_logits.sigmoid())
        # A NaN must reach the loss, where the step is skipped, and not an index.
        return [Maps(*own) for own in zip(*(part.detach().nan_to_num(0) for part in parts), strict=True)]


@dataclass
class Wireframe:
    junctions: Junctions
    pairs: torch.Tensor
    """Indices of junctions, best first."""
    scores: torch.Tensor

    @property
    def segments(self) -> torch.Tensor:
        return self.junctions.points[self.pairs]


class LineNet(nn.Module):
    def __init__(self, config: LineNetConfig) -> None:
        super().__init__()
        self.config, self.backbone = config, ImageBackbone(config.backbone)
        channels, inner = config.backbone.channels, max(config.backbone.channels // 4, 16)
        self.junction_head, self.line_head, self.offset_head = (
            nn.Sequential(nn.Conv2d(channels, inner, 3, padding=1), nn.ReLU(True), nn.Conv2d(inner, outputs, 1))
            for outputs in (1, 1, 2)
        )
        for head in (self.junction_head, self.line_head):
            nn.init.constant_(head.get_parameter("2.bias"), -4.0)  # few cells hold either
        self.line_features = nn.Conv2d(channels, config.dim_loi, 1)
        self.verifier = Verifier(config)
        self.boxes = BoxBranch(config) if config.box_branch else None

    def forward(self, images: torch.Tensor) -> Prediction:
        levels = self.backbone(images)
        junctions, lines, offsets = (
            head(levels[0]).float() for head in (self.junction_head, self.line_head, self.offset_head)
        )
        return Prediction(levels, self.line_features(levels[0]), junctions[:, 0], lines[:, 0], offsets.sigmoid() - 0.5)

    def losses(self, batch: dict[str, Any], prediction: Prediction | None = None) -> Sums:
        """Each term is normalised per image, and summed over the images."""
        prediction = prediction or self(batch["images"])
        samples = [sample_candidates(*own, self.config) for own in zip(prediction.maps(), batch["truths"], strict=True)]
        candidates, labels = zip(*samples, strict=True)
        logits = self.verifier(prediction.line_features, list(candidates)).split([*map(len, labels)])
        sums = {**map_losses(prediction, batch), **verifier_losses(logits, labels)}
        return {**sums, **self.boxes(prediction.levels, batch)} if self.boxes else sums

    def detect(self, prediction: Prediction) -> list[Wireframe]:
        settings, proposed = self.config.detection, []
        for maps in prediction.maps():
            pairs = all_pairs(junctions := maps.peaks(settings.n_dyn_junc, settings.eval_junc_thres))
            if 0 < settings.verified_pairs < len(pairs):
                pairs = pairs[maps.support(junctions, pairs).topk(settings.verified_pairs).indices]
            proposed.append((junctions, pairs))
        logits = self.verifier(prediction.line_features, [junctions.points[pairs] for junctions, pairs in proposed])
        found = []
        for (junctions, pairs), own in zip(proposed, logits.split([len(pairs) for _, pairs in proposed]), strict=True):
            # The verifier mostly judges the line between the ends, so its odds are weighted by theirs.
            best = (own + junctions.scores.log()[pairs].sum(1)).topk(min(settings.n_out_line, len(own)))
            found.append(Wireframe(junctions, pairs[best.indices], best.values.sigmoid()))
        return found


def map_losses(prediction: Prediction, batch: dict[str, Any]) -> Sums:
    is_junction, cells = batch["junction_maps"], batch["junction_maps"][0].numel()
    errors = (prediction.offsets - batch["offsets"]).abs().sum(1) * is_junction
    return {
        "jmap_loss": binary_cross_entropy_with_logits(prediction.junction_logits, is_junction, reduction="sum") / cells,
        "lmap_loss": binary_cross_entropy_with_logits(prediction.line_logits, batch["line_maps"], reduction="sum")
        / cells,
        "joff_loss": (errors.sum((1, 2)) / is_junction.sum((1, 2)).clamp_min(1)).sum(),
    }


def verifier_losses(logits: tuple[torch.Tensor, ...], labels: tuple[torch.Tensor, ...]) -> Sums:
    means = []
    for own, is_true in zip(logits, labels, strict=True):
        kinds = torch.stack([is_true, ~is_true])
        losses = binary_cross_entropy_with_logits(own, is_true.float(), reduction="none")
        means.append((losses * kinds).sum(1) / kinds.sum(1).clamp_min(1))
    positive, negative = torch.stack(means).sum(0)
    return {"lpos_loss": positive, "lneg_loss": negative}
