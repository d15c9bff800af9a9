"""The arithmetic of a training step, from its number of images and their labels' sizes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from modeling.flop_counting import PASSES, count_flops
from modeling.linenet.boxes import POOLED_SIZE, REGIONS_PER_IMAGE
from modeling.linenet.config import LineNetConfig
from modeling.linenet.model import LineNet
from modeling.linenet.sampler import slots_per_image
from modeling.linenet.truths import padded_truths_of


@dataclass
class TrainingFlops:
    """Of the forward and the backward pass. Only the device knows how many candidates are real, so all slots count."""

    config: LineNetConfig

    def __call__(self, batch: dict[str, Any]) -> float:
        config = self.config
        per_candidate = (config.dim_loi * config.n_pts1 + config.dim_fc) * config.dim_fc
        multiplications = slots_per_image(padded_truths_of(batch), config) * per_candidate
        if config.box_branch:
            multiplications += self._box_branch()
        return len(batch["images"]) * (self._convolutions + PASSES * 2.0 * multiplications)

    @cached_property
    def _convolutions(self) -> int:
        with torch.device("meta"):
            model = LineNet(replace(self.config, box_branch=False))
            image = torch.empty(1, self.config.image_height, self.config.image_width, 3)

        def forward() -> list[torch.Tensor]:
            maps = model(image)
            return [maps.line_features, maps.junction_logits, maps.line_logits, maps.offsets]

        return count_flops(forward).with_backward

    def _box_branch(self) -> int:
        config = self.config
        channels = config.backbone.channels
        rows, columns = config.grid
        cells = [
            math.ceil(rows / 2**level) * math.ceil(columns / 2**level) for level in range(config.backbone.stages + 1)
        ]
        smoothing = sum(cells[1:-1]) * 9 * channels**2
        proposal_head = sum(cells) * (9 * channels**2 + 15 * channels)
        region_head = REGIONS_PER_IMAGE * (channels * POOLED_SIZE**2 + config.dim_fc) * config.dim_fc
        return smoothing + proposal_head + region_head
