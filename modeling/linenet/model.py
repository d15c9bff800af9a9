"""The network, its losses and its detections."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from modeling.image_backbone import ImageBackbone
from modeling.linenet.boxes import BoxBranch
from modeling.linenet.config import LineNetConfig
from modeling.linenet.maps import Junctions, Maps, all_pairs
from modeling.linenet.sampler import sample_batch
from modeling.linenet.truths import padded_truths_of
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

    def stacked_maps(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The three fields of `Maps`, each with a first axis of images."""
        parts = (self.junction_logits.sigmoid(), self.offsets, self.line_logits.sigmoid())
        # A NaN must reach the loss, where the step is skipped, and not an index.
        junctions, offsets, lines = (part.detach().nan_to_num(0) for part in parts)
        return junctions, offsets, lines

    def maps(self) -> list[Maps]:
        return [Maps(*of_image) for of_image in zip(*self.stacked_maps(), strict=True)]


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

    def blocks(self) -> list[nn.Module]:
        """The repeated modules, which are worth compiling."""
        return self.backbone.blocks()

    def forward(self, images: torch.Tensor) -> Prediction:
        levels = self.backbone(images)
        junctions, lines, offsets = (
            head(levels[0]).float() for head in (self.junction_head, self.line_head, self.offset_head)
        )
        return Prediction(levels, self.line_features(levels[0]), junctions[:, 0], lines[:, 0], offsets.sigmoid() - 0.5)

    def losses(self, batch: dict[str, Any], prediction: Prediction | None = None) -> Sums:
        """Each term is normalised per image, and summed over the images."""
        prediction = prediction or self(batch["images"])
        junction_maps, offsets, line_maps = prediction.stacked_maps()
        candidates = sample_batch(junction_maps, offsets, line_maps, padded_truths_of(batch), self.config)
        logits = self.verifier(prediction.line_features, candidates.segments).view_as(candidates.is_true)
        sums = map_losses(prediction, batch) | candidate_losses(logits, candidates.is_true, candidates.is_real)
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


def candidate_losses(logits: torch.Tensor, is_true: torch.Tensor, is_real: torch.Tensor) -> Sums:
    """From [images, slots]: each image's mean over its true candidates and over its false ones, summed over images."""
    losses = binary_cross_entropy_with_logits(logits, is_true.float(), reduction="none")
    kinds = torch.stack([is_true & is_real, ~is_true & is_real])
    positive, negative = ((losses * kinds).sum(2) / kinds.sum(2).clamp_min(1)).sum(1)
    return {"lpos_loss": positive, "lneg_loss": negative}


def verifier_losses(logits: tuple[torch.Tensor, ...], labels: tuple[torch.Tensor, ...]) -> Sums:
    """`candidate_losses` from a tensor for each image."""
    is_real = [torch.ones_like(of_image) for of_image in labels]
    return candidate_losses(*(pad_sequence(list(rows), batch_first=True) for rows in (logits, labels, is_real)))
