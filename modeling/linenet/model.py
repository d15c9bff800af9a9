"""The network, and the wireframes that it detects. Points are (x, y), in cells of the stride-4 feature map."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from modeling.image_backbone import ImageBackbone
from modeling.linenet.boxes import BoxBranch
from modeling.linenet.config import LineNetConfig
from modeling.linenet.maps import Junctions, Maps, all_pairs
from modeling.linenet.sampler import Candidates, sample_batch
from modeling.linenet.truths import padded_truths_of
from modeling.linenet.verifier import Verifier


@dataclass
class Prediction:
    """What the backbone and the heads give for a batch of images."""

    levels: list[torch.Tensor]
    """The feature pyramid, finest level first."""
    line_features: torch.Tensor
    """[images, dim_loi, rows, columns]: what the verifier pools along a candidate."""
    junction_logits: torch.Tensor
    """[images, rows, columns]"""
    line_logits: torch.Tensor
    """[images, rows, columns]"""
    offsets: torch.Tensor
    """[images, 2, rows, columns]: where a junction lies from the centre of its cell."""

    def stacked_maps(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gives the three fields of `Maps`, each with a first axis of images."""
        # A NaN must reach the loss, where the step is skipped. It must not become an index.
        junction_maps = self.junction_logits.detach().sigmoid().nan_to_num(0)
        offsets = self.offsets.detach().nan_to_num(0)
        line_maps = self.line_logits.detach().sigmoid().nan_to_num(0)
        return junction_maps, offsets, line_maps

    def maps(self) -> list[Maps]:
        return [Maps(*of_image) for of_image in zip(*self.stacked_maps(), strict=True)]


@dataclass
class Wireframe:
    junctions: Junctions
    pairs: torch.Tensor
    """[segments, 2]: indices of junctions, best segment first."""
    scores: torch.Tensor
    """[segments]"""

    @property
    def segments(self) -> torch.Tensor:
        """[segments, 2, 2]"""
        return self.junctions.points[self.pairs]


class LineNet(nn.Module):
    """A backbone with heads for junctions and lines, and a verifier of the segments between the junctions."""

    def __init__(self, config: LineNetConfig) -> None:
        super().__init__()
        channels = config.backbone.channels
        self.config = config
        self.backbone = ImageBackbone(config.backbone)
        self.junction_head = _new_head(channels, outputs=1)
        self.line_head = _new_head(channels, outputs=1)
        self.offset_head = _new_head(channels, outputs=2)
        for head in (self.junction_head, self.line_head):
            nn.init.constant_(head.get_parameter("2.bias"), -4.0)  # few cells hold a junction or a line
        self.line_features = nn.Conv2d(channels, config.dim_loi, 1)
        self.verifier = Verifier(config)
        self.boxes = BoxBranch(config) if config.box_branch else None

    def blocks(self) -> list[nn.Module]:
        """Gives the repeated modules, which are worth compiling."""
        return self.backbone.blocks()

    def forward(self, images: torch.Tensor) -> Prediction:
        """`images` is [images, height, width, 3], in bytes."""
        levels = self.backbone(images)
        features = levels[0]  # [images, channels, rows, columns]
        junction_logits = self.junction_head(features).float()
        line_logits = self.line_head(features).float()
        offset_logits = self.offset_head(features).float()
        return Prediction(
            levels=levels,
            line_features=self.line_features(features),
            junction_logits=junction_logits[:, 0],
            line_logits=line_logits[:, 0],
            offsets=offset_logits.sigmoid() - 0.5,
        )

    def verify_sample(self, prediction: Prediction, batch: dict[str, Any]) -> tuple[Candidates, torch.Tensor]:
        """Draws the candidates that the verifier trains on. Gives them, and its logits as [images, slots]."""
        junction_maps, offsets, line_maps = prediction.stacked_maps()
        candidates = sample_batch(junction_maps, offsets, line_maps, padded_truths_of(batch), self.config)
        logits = self.verifier(prediction.line_features, candidates.segments)
        return candidates, logits.view_as(candidates.is_true)

    def detect(self, prediction: Prediction) -> list[Wireframe]:
        proposals = [self._propose(maps) for maps in prediction.maps()]
        segments = [junctions.points[pairs] for junctions, pairs in proposals]
        all_logits = self.verifier(prediction.line_features, segments)
        logits_by_image = all_logits.split([len(of_image) for of_image in segments])

        wireframes = []
        for (junctions, pairs), logits in zip(proposals, logits_by_image, strict=True):
            # The verifier mostly judges the line between the ends, so its odds are weighted by their probabilities.
            log_odds = logits + junctions.scores.log()[pairs].sum(1)
            best = log_odds.topk(min(self.config.detection.n_out_line, len(log_odds)))
            wireframes.append(Wireframe(junctions, pairs[best.indices], best.values.sigmoid()))
        return wireframes

    def _propose(self, maps: Maps) -> tuple[Junctions, torch.Tensor]:
        """Gives an image's junctions, and the pairs of them [pairs, 2] that are worth verifying."""
        settings = self.config.detection
        junctions = maps.peaks(settings.n_dyn_junc, settings.eval_junc_thres)
        pairs = all_pairs(junctions)
        if 0 < settings.verified_pairs < len(pairs):
            best = maps.support(junctions, pairs).topk(settings.verified_pairs)
            pairs = pairs[best.indices]
        return junctions, pairs


def _new_head(channels: int, outputs: int) -> nn.Module:
    hidden_channels = max(channels // 4, 16)
    return nn.Sequential(
        nn.Conv2d(channels, hidden_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden_channels, outputs, 1),
    )
