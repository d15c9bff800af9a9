"""GraphDoc for one page as one graph. It finds the neighbours itself, for any number of regions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from exporting.onnx.images import resized, size_of
from modeling.graphdoc.config import FRAME, GraphDocConfig
from modeling.graphdoc.graph import Edges, ranks_by_content
from modeling.graphdoc.heads import GraphDoc
from modeling.graphdoc.links import CANDIDATES

_FAR = 2**50


class GraphDocGraph(nn.Module):
    def __init__(self, model: GraphDoc, config: GraphDocConfig) -> None:
        super().__init__()
        self.model = model
        self.config = config

    def forward(self, image: torch.Tensor, boxes: torch.Tensor, sentences: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Takes bytes [height, width, 3], boxes [regions, 4] in pixels, and vectors [regions, sentence size].

        Gives the probabilities [regions, classes], or [classes] for a page. For the task `link`, it also gives each
        region's possible keys [regions, k], which are padded with -1, and their probabilities.
        """
        config = self.config
        boxes = (boxes.double() * FRAME / size_of(image).repeat(2)).long().clamp(0, FRAME)
        nearest = _nearest(boxes, sentences, max(config.neighbours - 1, CANDIDATES + 1))  # [regions, count]
        nearest = torch.cat([torch.full_like(nearest[:1], -1), nearest])  # The global node is first.
        nearest = nearest.where(nearest < 0, nearest + 1)
        near = torch.cat([torch.zeros_like(nearest[:, :1]), nearest[:, : config.neighbours - 1]], dim=1)
        boxes = torch.cat([torch.tensor([[0, 0, FRAME, FRAME]]), boxes])
        batch = {
            "boxes": boxes,
            "sentences": torch.cat([torch.zeros_like(sentences[:1]), sentences]),
            "global_nodes": torch.tensor([0]),
            "page_of_node": torch.zeros_like(boxes[:, 0]),
        }
        if config.backbone:
            batch["images"] = resized(image, config.image_size, config.image_size)[None]

        graph: Any = _OnePage.of(boxes, near)
        states, _ = self.model.encoder.encode(batch, graph)
        logits = self.model.class_logits(states, batch)
        if config.task == "classify":
            return (logits[0].softmax(0),)
        if config.task == "label":
            return (logits[1:].softmax(1),)
        candidates = nearest[:, 1 : CANDIDATES + 1]
        link_scores = self.model.heads["link"](states, logits, boxes, candidates).sigmoid() * (candidates >= 0)
        return logits[1:].softmax(1), (candidates[1:] - 1).clamp_min(-1), link_scores[1:]


def _nearest(boxes: torch.Tensor, sentences: torch.Tensor, count: int) -> torch.Tensor:
    """`nearest_regions`, padded with -1 to [regions, count]."""
    regions = torch.arange(boxes.shape[0])
    centres = boxes[:, :2] + boxes[:, 2:]
    offsets = centres[:, None] - centres
    distances = (offsets * offsets).sum(2).masked_fill(regions[:, None] == regions, -1)
    untied = distances * boxes.shape[0] + ranks_by_content(boxes, sentences)
    best = nn.functional.pad(untied, (0, count), value=_FAR).topk(count, largest=False)
    return best.indices.masked_fill(best.values == _FAR, -1)


class _OneBin:
    """Stands for `Bins`."""

    def fill(self, values: torch.Tensor) -> torch.Tensor:
        return values[None]

    def unpack(self, binned: torch.Tensor) -> torch.Tensor:
        return binned[0]

    def same_sequence(self) -> torch.Tensor:
        return torch.ones(1, 1, 1, dtype=torch.bool)


@dataclass
class _OnePage:
    """Stands for `Graph`, which is worked out on the host from the pages' sizes."""

    near: Edges
    bins: _OneBin
    global_of_node: torch.Tensor
    is_global: torch.Tensor
    offsets_from_global: torch.Tensor

    @classmethod
    def of(cls, boxes: torch.Tensor, near: torch.Tensor) -> "_OnePage":
        nodes = torch.arange(boxes.shape[0])
        from_global = Edges.of(boxes[:1], nodes[None], boxes).offsets[0]
        return cls(Edges.of(boxes, near, boxes), _OneBin(), torch.zeros_like(nodes), nodes == 0, from_global)
