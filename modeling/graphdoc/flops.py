"""The arithmetic of a training step, from the sizes of its pages. Padding does not count."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from modeling.flop_counting import PASSES, Flops, count_flops
from modeling.graphdoc.config import GraphDocConfig
from modeling.graphdoc.graph import RELATIVE_SIZE
from modeling.image_backbone import STRIDE, ImageBackbone


@dataclass
class TrainingFlops:
    """Of the forward and the backward pass. The heads are too small to matter."""

    config: GraphDocConfig

    def __call__(self, batch: dict[str, Any]) -> float:
        sizes = batch["sizes"]
        backbone = self.config.backbone
        multiplications = self._stream(self.config.sentence_size, sizes) + self.config.layers * self._layer(sizes)
        if backbone is None:
            return PASSES * 2.0 * multiplications

        multiplications += self._stream(backbone.channels, sizes)
        cells = math.ceil(self.config.image_size / STRIDE) ** 2
        pooling = sum(sizes) * (3 * cells * backbone.channels + 9 * backbone.channels**2)
        # The shares of the cells need no gradient, so pooling takes two passes.
        flops = 2.0 * (PASSES * multiplications + 2 * pooling) + len(sizes) * self._per_image.with_backward
        if "uncovered_images" in batch:
            flops += 2.0 * pooling + len(sizes) * self._per_image.forward
        return flops

    @property
    def _block_per_node(self) -> int:
        width = self.config.hidden_size
        return 4 * width**2 + 2 * width * self.config.intermediate_size

    def _stream(self, inputs: int, sizes: list[int]) -> int:
        width = self.config.hidden_size
        attention = 2 * width * sum(size**2 for size in sizes)
        return sum(sizes) * (inputs * width + self._block_per_node) + attention

    def _layer(self, sizes: list[int]) -> int:
        config = self.config
        width = config.hidden_size
        gate = 2 * width**2 if config.backbone else 0
        box_query = width**2 + width * RELATIVE_SIZE
        edges = sum(size * min(size, config.neighbours) for size in sizes)
        per_edge = 2 * width + config.heads * RELATIVE_SIZE
        return sum(sizes) * (gate + box_query + self._block_per_node) + edges * per_edge

    @cached_property
    def _per_image(self) -> Flops:
        assert self.config.backbone
        with torch.device("meta"):
            backbone = ImageBackbone(self.config.backbone)
            image = torch.empty(1, self.config.image_size, self.config.image_size, 3)
            box = torch.empty(1, 5, dtype=torch.long)
        return count_flops(lambda: backbone(image, box)[:1])
