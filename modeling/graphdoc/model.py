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
    """Adds the boxes' embeddings to text or image features, and passes them through one block of full attention."""

    def __init__(self, config: GraphDocConfig, inputs: int) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, NORM_EPSILON)
        self.dropout = nn.Dropout(config.dropout)
        self.block = Block(config, PageAttention(config))

    def forward(self, features: torch.Tensor, layout: torch.Tensor, graph: Graph) -> torch.Tensor:
        """From `features` [nodes, inputs] and the boxes' embeddings `layout` [nodes, width] to [nodes, width]."""
        states = self.projection(self.dropout(features)) + layout
        states = self.dropout(self.norm(states))
        return self.block(states, graph)


class Encoder(nn.Module):
    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        self.layout = LayoutEmbedding(config.hidden_size)
        self.mask_vector = nn.Parameter(torch.zeros(config.sentence_size))
        self.text = Stream(config, config.sentence_size)
        self.visual = Stream(config, config.backbone.channels) if config.backbone else None
        self.box_keys = BoxKeys(config)
        self.layers = nn.ModuleList(GraphLayer(config) for _ in range(config.layers))
        weight_std = 0.02 * (768 / config.hidden_size) ** 0.5  # BERT's, scaled to this width
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=weight_std)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        self.backbone = ImageBackbone(config.backbone, 2 * config.dropout) if config.backbone else None
        self.recompute = False

    def region_features(self, images: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
        """Gives [nodes, channels]: the mean of the feature map over the cells that each node's box touches."""
        assert self.backbone
        image_size = images.shape[1]
        last_cell = (image_size - 1) // STRIDE
        cells = (batch["boxes"] * image_size // (FRAME * STRIDE)).clamp_max(last_cell)  # [nodes, 4]
        regions = torch.cat([batch["page_of_node"][:, None], cells[:, :2], cells[:, 2:] + 1], dim=1)
        return self.backbone(images, regions)[0]

    def forward(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the nodes' states and their boxes' embeddings, both as [nodes, width]."""
        boxes = batch.get("moved_boxes", batch["boxes"])  # [nodes, 4]
        global_nodes = batch["global_nodes"]
        near_edges = Edges.of(boxes, batch["near"], boxes)
        global_edges = Edges.of(boxes[global_nodes], batch["whole"], boxes)
        return self.encode(batch, Graph(batch["sizes"], global_nodes, near_edges, global_edges))

    def encode(self, batch: dict[str, Any], graph: Graph) -> tuple[torch.Tensor, torch.Tensor]:
        boxes = batch.get("moved_boxes", batch["boxes"])
        box_embeddings = self.layout(boxes)

        # The mask vector is used even if nothing is hidden, so that it has a gradient in every batch.
        is_hidden = batch["hidden"] if "hidden" in batch else torch.zeros_like(boxes[:, 0], dtype=torch.bool)
        sentences = torch.where(is_hidden[:, None], self.mask_vector, batch["sentences"])
        states = self.text(sentences, box_embeddings, graph)
        visual = None
        if self.visual:
            visual = self.visual(self.region_features(batch["images"], batch), box_embeddings, graph)

        box_keys = self.box_keys()
        for layer in self.layers:
            if self.recompute and self.training:
                states = recomputed(layer, states, visual, graph, box_keys)
            else:
                states = layer(states, visual, graph, box_keys)
        return states, box_embeddings
