"""The blocks of GraphDoc, over the nodes of several pages as [nodes, width]."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from modeling.bins import Bins, offsets_within
from modeling.graphdoc.config import FRAME, GraphDocConfig
from modeling.graphdoc.graph import RELATIVE_SIZE, Edges
from modeling.host_values import to_device

NORM_EPSILON = 1e-12


class LayoutEmbedding(nn.Module):
    """Four learned tables. They start as sinusoids, so that nearby positions are alike before any training."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, part = width, math.ceil(width / 6)
        cycles = torch.logspace(-1, 4, part, base=2)
        # Once transformers has loaded a sentence encoder, linspace no longer heeds `with torch.device("meta")`.
        angles = torch.linspace(0, 2 * math.pi, FRAME + 1, device=cycles.device)
        waves = (angles[:, None] * cycles + torch.arange(part) * math.pi / 2).sin()
        self.x, self.y, self.height, self.length = (
            nn.Embedding.from_pretrained(waves.clone(), freeze=False) for _ in range(4)
        )

    def forward(self, boxes: torch.Tensor) -> torch.Tensor:
        corners = torch.stack([self.x(boxes[:, ::2]), self.y(boxes[:, 1::2])], dim=2).flatten(1)
        length, height = (boxes[:, 2:] - boxes[:, :2]).T
        return torch.cat([corners, self.height(height), self.length(length)], dim=1)[:, : self.width]


@dataclass
class Graph:
    """Graph layers read only its tensors of one row a node, so that one compiled graph fits every batch."""

    sizes: list[int]
    global_nodes: torch.Tensor
    near: Edges
    whole: Edges
    """Those of the global nodes."""

    bins: Bins = field(init=False)
    global_of_node: torch.Tensor = field(init=False)
    """[nodes]: the global node of each node's page."""
    is_global: torch.Tensor = field(init=False)
    offsets_from_global: torch.Tensor = field(init=False)
    """[nodes, RELATIVE_SIZE]: those of the edge from that global node."""

    def __post_init__(self) -> None:
        device = self.global_nodes.device
        self.bins = Bins.of(self.sizes, device)
        page_of_node = to_device(np.arange(len(self.sizes)).repeat(self.sizes), device)
        place_in_page = to_device(offsets_within(self.sizes), device)
        self.global_of_node = self.global_nodes[page_of_node]
        self.is_global = place_in_page == 0
        self.offsets_from_global = self.whole.offsets[page_of_node, place_in_page]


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
        bins = graph.bins
        query, key, value = (bins.fill(part).transpose(1, 2) for part in self.project(states))
        dropout = self.dropout if self.training else 0.0
        attended = nn.functional.scaled_dot_product_attention(query, key, value, bins.same_sequence()[:, None], dropout)
        return bins.empty(attended.transpose(1, 2)).flatten(1)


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
        regions = self._read_neighbours(query, box_query, key, value, graph.near)
        pages = self._read_pages(query, box_query, key, value, graph)
        return torch.where(graph.is_global[:, None, None], pages, regions).flatten(1)

    def _read_neighbours(
        self, query: torch.Tensor, box_query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, edges: Edges
    ) -> torch.Tensor:
        keys = key.index_select(0, edges.keys.flatten()).unflatten(0, edges.keys.shape)  # [nodes, k, heads, head size]
        values = value.index_select(0, edges.keys.flatten()).unflatten(0, edges.keys.shape)
        scores = (query[:, None] * keys).sum(-1).float() + edges.offsets @ box_query.mT  # [nodes, k, heads]
        scores = (scores / math.sqrt(query.shape[-1])).masked_fill(~edges.is_real[..., None], -math.inf)
        weights = nn.functional.dropout(scores.softmax(1), self.dropout, self.training).to(values.dtype)
        return (weights[..., None] * values).sum(1)

    def _read_pages(
        self, query: torch.Tensor, box_query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, graph: Graph
    ) -> torch.Tensor:
        """Only the global nodes' rows hold a result. Each node is the key of one edge, so nothing is padded."""
        readers = graph.global_of_node
        content_scores = (query.float().index_select(0, readers) * key).sum(-1)  # [nodes, heads]
        box_scores = (box_query.float().index_select(0, readers) * graph.offsets_from_global[:, None]).sum(-1)
        scores = (content_scores + box_scores) / math.sqrt(query.shape[-1])
        weights = nn.functional.dropout(_softmax_by_group(scores, readers), self.dropout, self.training)
        weighted = weights[..., None] * value
        return torch.zeros_like(weighted).index_add(0, readers, weighted).to(value.dtype)


def _softmax_by_group(scores: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Over those rows of [rows, heads] that have the same number in `groups`, which is below the count of rows."""
    lowest = torch.full_like(scores, -math.inf)
    peaks = lowest.scatter_reduce(0, groups[:, None].expand_as(scores), scores.detach(), "amax")
    powers = (scores - peaks.index_select(0, groups)).exp()
    totals = torch.zeros_like(powers).index_add(0, groups, powers)
    return powers / totals.index_select(0, groups)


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
