"""The side task: Faster R-CNN finds the box around each segment. The boxes play no part in detecting lines."""

from typing import Any

import torch
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import MultiScaleRoIAlign

from modeling.image_backbone import STRIDE
from modeling.linenet.config import LineNetConfig
from modeling.linenet.truths import padded_truths_of
from trainyard.compiled import obstacle_to_triton
from trainyard.errors import UserError

BOX_TERMS = ("loss_objectness", "loss_rpn_box_reg", "loss_classifier", "loss_box_reg")
"""The names of Faster R-CNN's four losses."""
POOLED_SIZE = 14
REGIONS_PER_IMAGE = 512
_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_PROPOSALS = {"training": 2000, "testing": 1000}


class _ProposalHead(RPNHead):
    def forward(self, levels: list[torch.Tensor]) -> Any:
        objectness, box_deltas = super().forward(levels)
        # Boxes are decoded from these, and 16 bits cannot tell neighbouring pixels apart.
        return [[level.float() for level in objectness], [level.float() for level in box_deltas]]


class BoxBranch(nn.Module):
    def __init__(self, config: LineNetConfig) -> None:
        super().__init__()
        channels = config.backbone.channels
        stages = config.backbone.stages
        self.smoothing = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(stages - 1))
        anchor_sizes = [(32 * 2**level,) for level in range(stages + 1)]
        self.proposals = RegionProposalNetwork(
            AnchorGenerator(anchor_sizes, [_ASPECT_RATIOS] * len(anchor_sizes)),
            _ProposalHead(channels, len(_ASPECT_RATIOS)),
            fg_iou_thresh=0.7, bg_iou_thresh=0.3, batch_size_per_image=256, positive_fraction=0.5,
            pre_nms_top_n=_PROPOSALS, post_nms_top_n=_PROPOSALS, nms_thresh=0.7,
        )  # fmt: skip
        self.regions = RoIHeads(
            MultiScaleRoIAlign([str(level) for level in range(stages)], POOLED_SIZE, sampling_ratio=2),
            TwoMLPHead(channels * POOLED_SIZE**2, config.dim_fc),
            FastRCNNPredictor(config.dim_fc, num_classes=2),
            fg_iou_thresh=0.5, bg_iou_thresh=0.5, batch_size_per_image=REGIONS_PER_IMAGE, positive_fraction=0.25,
            bbox_reg_weights=None, score_thresh=0.05, nms_thresh=0.5, detections_per_img=100,
        )  # fmt: skip

    def train(self, mode: bool = True) -> "BoxBranch":
        return super().train()  # torchvision computes no losses otherwise, and only they are wanted

    def forward(self, levels: list[torch.Tensor], batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Gives the four losses of `BOX_TERMS`, as sums over the images."""
        pyramid = [levels[0]]  # the backbone has smoothed this one
        for smooth, level in zip(self.smoothing, levels[1:], strict=True):
            pyramid.append(smooth(level))
        pyramid.append(pyramid[-1][..., ::2, ::2])  # a coarser level, for the largest anchors
        features = {str(index): level.float() for index, level in enumerate(pyramid)}

        truths = padded_truths_of(batch)
        targets = []
        for segments, count in zip(truths["segments"], truths["segment_counts"], strict=True):
            boxes = segment_boxes(segments[:count])
            targets.append({"boxes": boxes, "labels": boxes.new_ones(count, dtype=torch.long)})

        images = batch["images"].permute(0, 3, 1, 2)  # [images, 3, height, width]
        sizes = [tuple(images.shape[2:])] * len(images)
        proposals, proposal_losses = self.proposals(ImageList(images, sizes), features, targets)
        _, region_losses = self.regions(features, proposals, sizes, targets)
        mean_losses = proposal_losses | region_losses
        return {name: mean.float() * len(images) for name, mean in mean_losses.items()}


def check_box_branch_can_run(device: torch.device) -> None:
    """torchvision's deterministic RoIAlign exists only as compiled code."""
    obstacle = obstacle_to_triton()
    if obstacle and device.type == "cuda" and torch.are_deterministic_algorithms_enabled():
        raise UserError(f"with --deterministic true, the box branch has to compile its RoIAlign, but {obstacle}")


def segment_boxes(segments: torch.Tensor) -> torch.Tensor:
    """Gives each segment's box [segments, 4] in pixels. It is grown by one, so that no box is without an area."""
    return torch.cat([segments.amin(1) * STRIDE - 1, segments.amax(1) * STRIDE + 1], dim=1)
