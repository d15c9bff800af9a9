"""The GraphDoc encoder."""

from typing import Any

import torch
from torch import nn

from modeling.batch_norm import recomputed
from modeling.graphdoc.config import FRAME, GraphDocConfig
from modeling.graphdoc.graph import Edges
from modeling.graphdoc.layers import NORM_EPSILON, Block, BoxKeys, Graph, GraphLayer, LayoutEmbedding, PageAttention
from modeling.image_backbone import STRIDE, ImageBackbone


class Stream(nn.Module):
    """Text or pixels, with the layout, through one block of full attention."""

    def __init__(self, config: GraphDocConfig, inputs: int) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, config.hidden_size)
        self.norm, self.dropout = nn.LayerNorm(config.hidden_size, NORM_EPSILON), nn.Dropout(config.dropout)
        self.block = Block(config, PageAttention(config))

    def forward(self, features: torch.Tensor, layout: torch.Tensor, graph: Graph) -> torch.Tensor:
        return self.block(self.dropout(self.norm(self.projection(self.dropout(features)) + layout)), graph)


class Encoder(nn.Module):
    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        self.layout = LayoutEmbedding(config.hidden_size)
        self.mask_vector = nn.Parameter(torch.zeros(config.sentence_size))
        self.text = Stream(config, config.sentence_size)
        self.visual = Stream(config, config.backbone.channels) if config.backbone else None
        self.box_keys = BoxKeys(config)
        self.layers = nn.ModuleList(GraphLayer(config) for _ in range(config.layers))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02 * (768 / config.hidden_size) ** 0.5)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        self.backbone = ImageBackbone(config.backbone, 2 * config.dropout) if config.backbone else None
        self.recompute = False

    def region_features(self, images: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
        """The mean of the feature map over the cells that each box touches, so the global node sees the whole page."""
        assert self.backbone
        cells = (batch["boxes"] * images.shape[1] // (FRAME * STRIDE)).clamp_max((images.shape[1] - 1) // STRIDE)
        return self.backbone(images, torch.cat([batch["page_of_node"][:, None], cells[:, :2], cells[:, 2:] + 1], 1))[0]

    def forward(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """The nodes' states, and their layout embeddings."""
        boxes, global_nodes, sentences = (
            batch.get("moved_boxes", batch["boxes"]),
            batch["global_nodes"],
            batch["sentences"],
        )
        near, whole = Edges.of(boxes, batch["near"], boxes), Edges.of(boxes[global_nodes], batch["whole"], boxes)
        graph, layout = Graph(batch["sizes"], global_nodes, near, whole), self.layout(boxes)
        hidden = batch["hidden"] if "hidden" in batch else boxes.new_zeros(len(boxes), dtype=torch.bool)
        states = self.text(torch.where(hidden[:, None], self.mask_vector, sentences), layout, graph)
        visual = self.visual(self.region_features(batch["images"], batch), layout, graph) if self.visual else None
        inputs = (visual, graph, self.box_keys())
        for layer in self.layers:
            states = recomputed(layer, states, *inputs) if self.recompute and self.training else layer(states, *inputs)
        return states, layout
