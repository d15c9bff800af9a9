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

BOX_TERMS = ("loss_objectness", "loss_rpn_box_reg", "loss_classifier", "loss_box_reg")
POOLED_SIZE = 14
REGIONS_PER_IMAGE = 512
_PROPOSALS = {"training": 2000, "testing": 1000}


class _ProposalHead(RPNHead):
    def forward(self, levels: list[torch.Tensor]) -> Any:
        return [[level.float() for level in outputs] for outputs in super().forward(levels)]  # 16 bits blur pixels


class BoxBranch(nn.Module):
    def __init__(self, config: LineNetConfig) -> None:
        super().__init__()
        channels, stages = config.backbone.channels, config.backbone.stages
        self.smoothing = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(stages - 1))
        self.proposals = RegionProposalNetwork(
            AnchorGenerator([(32 * 2**level,) for level in range(stages + 1)], [(0.5, 1.0, 2.0)] * (stages + 1)),
            _ProposalHead(channels, 3),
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
        """The four losses, as sums over the images."""
        levels = [levels[0], *(smooth(level) for smooth, level in zip(self.smoothing, levels[1:], strict=True))]
        features = {str(index): level.float() for index, level in enumerate([*levels, levels[-1][..., ::2, ::2]])}
        images = batch["images"].permute(0, 3, 1, 2)
        sizes = [tuple(images.shape[2:])] * len(images)
        truths = padded_truths_of(batch)
        rows = zip(truths["segments"], truths["segment_counts"], strict=True)
        boxes = [segment_boxes(segments[:count]) for segments, count in rows]
        targets = [{"boxes": own, "labels": own.new_ones(len(own), dtype=torch.long)} for own in boxes]
        proposals, proposal_losses = self.proposals(ImageList(images, sizes), features, targets)
        _, region_losses = self.regions(features, proposals, sizes, targets)
        return {name: mean.float() * len(images) for name, mean in {**proposal_losses, **region_losses}.items()}


def segment_boxes(segments: torch.Tensor) -> torch.Tensor:
    """In pixels, and grown by one, so that an axis-parallel segment has an area."""
    return torch.cat([segments.amin(1) * STRIDE - 1, segments.amax(1) * STRIDE + 1], dim=1)
