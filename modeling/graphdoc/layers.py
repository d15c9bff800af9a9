"""The blocks of GraphDoc, over the nodes of several pages as [nodes, width]."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from modeling.graphdoc.config import FRAME, GraphDocConfig
from modeling.graphdoc.graph import RELATIVE_SIZE, Edges

NORM_EPSILON = 1e-12


class LayoutEmbedding(nn.Module):
    """Four learned tables. They start as sinusoids, so that nearby positions are alike before any training."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, part = width, math.ceil(width / 6)
        cycles = torch.logspace(-1, 4, part, base=2)
        waves = (torch.linspace(0, 2 * math.pi, FRAME + 1)[:, None] * cycles + torch.arange(part) * math.pi / 2).sin()
        self.x, self.y, self.height, self.length = (
            nn.Embedding.from_pretrained(waves.clone(), freeze=False) for _ in range(4)
        )

    def forward(self, boxes: torch.Tensor) -> torch.Tensor:
        corners = torch.stack([self.x(boxes[:, ::2]), self.y(boxes[:, 1::2])], dim=2).flatten(1)
        length, height = (boxes[:, 2:] - boxes[:, :2]).T
        return torch.cat([corners, self.height(height), self.length(length)], dim=1)[:, : self.width]


@dataclass
class Graph:
    sizes: list[int]
    global_nodes: torch.Tensor
    near: Edges
    whole: Edges
    """Those of the global nodes."""


class PageAttention(nn.Module):
    """Every node reads its whole page."""

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads, self.dropout = config.heads, config.dropout
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.query_bias, self.value_bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def project(self, states: torch.Tensor) -> list[torch.Tensor]:
        query, key, value = self.qkv(states).chunk(3, dim=1)
        parts = (query + self.query_bias.to(key.dtype), key, value + self.value_bias.to(key.dtype))
        return [part.unflatten(1, (self.heads, -1)) for part in parts]

    def forward(self, states: torch.Tensor, graph: Graph) -> torch.Tensor:
        by_page = (part.transpose(0, 1)[None].split(graph.sizes, dim=2) for part in self.project(states))
        dropout = self.dropout if self.training else 0.0
        attended = [
            nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout)[0].transpose(0, 1)
            for query, key, value in zip(*by_page, strict=True)
        ]
        return torch.cat(attended).flatten(1)


class GraphAttention(PageAttention):
    """A region reads its neighbours and the global node, which reads the whole page."""

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__(config)
        self.box_query = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, states: torch.Tensor, graph: Graph, box_keys: torch.Tensor | None = None) -> torch.Tensor:
        """`box_keys` is [heads, head size, RELATIVE_SIZE]: the map from an edge's offsets to its key."""
        assert box_keys is not None
        query, key, value = self.project(states)
        # The map is applied to the query, once a node, instead of to each of its edges.
        box_query = torch.einsum("nhd,hdr->nhr", self.box_query(query.flatten(1)).view_as(query), box_keys)
        regions = self._attend(query, box_query, key, value, graph.near)
        pages = self._attend(query[graph.global_nodes], box_query[graph.global_nodes], key, value, graph.whole)
        return regions.index_copy(0, graph.global_nodes, pages).flatten(1)

    def _attend(
        self, query: torch.Tensor, box_query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, edges: Edges
    ) -> torch.Tensor:
        keys, values = (
            part.index_select(0, edges.keys.flatten()).unflatten(0, edges.keys.shape) for part in (key, value)
        )
        scores = (query[:, None] * keys).sum(-1).float() + edges.offsets @ box_query.mT  # [queries, k, heads]
        scores = (scores / math.sqrt(query.shape[-1])).masked_fill(~edges.is_real[..., None], -math.inf)
        weights = nn.functional.dropout(scores.softmax(1), self.dropout, self.training).to(values.dtype)
        return (weights[..., None] * values).sum(1)


class Block(nn.Module):
    """A post-norm BERT block."""

    def __init__(self, config: GraphDocConfig, attention: nn.Module) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.attention, self.attention_output = attention, nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.attention_norm, self.output_norm = (nn.LayerNorm(width, NORM_EPSILON) for _ in range(2))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, states: torch.Tensor, *context: object) -> torch.Tensor:
        states = self.attention_norm(states + self.dropout(self.attention_output(self.attention(states, *context))))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))


class GraphLayer(nn.Module):
    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        width = config.hidden_size
        gate = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 1), nn.Sigmoid())
        self.gate = gate if config.backbone else None
        self.block = Block(config, GraphAttention(config))

    def forward(
        self, states: torch.Tensor, visual: torch.Tensor | None, graph: Graph, box_keys: torch.Tensor
    ) -> torch.Tensor:
        if self.gate and visual is not None:
            states = states + self.gate(torch.cat([states, visual], dim=1)) * (visual - states)
        return self.block(states, graph, box_keys)


class BoxKeys(nn.Module):
    """Upstream's four maps, one a corner, add up to this one. Their bias would cancel in the softmax."""

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        shape = (config.heads, config.hidden_size // config.heads, RELATIVE_SIZE)
        self.weight = nn.Parameter(torch.randn(shape) / math.sqrt(RELATIVE_SIZE))

    def forward(self) -> torch.Tensor:
        return self.weight.clone()  # ZeRO-3 frees the parameter itself when this returns
