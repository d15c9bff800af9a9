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
    """Embeds a box by its two corners, its height and its length, each in a sixth of the width.

    The tables are learned. They start as sinusoids, so that nearby positions are alike before any training.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        part_width = math.ceil(width / 6)
        cycles_per_page = torch.logspace(-1, 4, part_width, base=2)
        # Once transformers has loaded a sentence encoder, linspace no longer heeds `with torch.device("meta")`.
        angles = torch.linspace(0, 2 * math.pi, FRAME + 1, device=cycles_per_page.device)
        phases = torch.arange(part_width) * math.pi / 2
        sinusoids = (angles[:, None] * cycles_per_page + phases).sin()  # [FRAME + 1, part width]
        self.x = nn.Embedding.from_pretrained(sinusoids.clone(), freeze=False)
        self.y = nn.Embedding.from_pretrained(sinusoids.clone(), freeze=False)
        self.height = nn.Embedding.from_pretrained(sinusoids.clone(), freeze=False)
        self.length = nn.Embedding.from_pretrained(sinusoids.clone(), freeze=False)

    def forward(self, boxes: torch.Tensor) -> torch.Tensor:
        """From [nodes, 4] to [nodes, width]."""
        x_embeddings = self.x(boxes[:, ::2])  # [nodes, 2, part width]
        y_embeddings = self.y(boxes[:, 1::2])
        corners = torch.stack([x_embeddings, y_embeddings], dim=2).flatten(1)
        length, height = (boxes[:, 2:] - boxes[:, :2]).T
        embeddings = torch.cat([corners, self.height(height), self.length(length)], dim=1)
        return embeddings[:, : self.width]


@dataclass
class Graph:
    """Which nodes attend to which.

    The graph layers read only those of its tensors that have one row for each node, so that one compiled layer fits
    every batch.
    """

    sizes: list[int]
    """How many nodes each page has."""
    global_nodes: torch.Tensor
    """[pages]"""
    near: Edges
    """The edges from each node to its neighbours."""
    whole: Edges
    """The edges from each global node to its whole page."""

    bins: Bins = field(init=False)
    global_of_node: torch.Tensor = field(init=False)
    """[nodes]: the global node of each node's page."""
    is_global: torch.Tensor = field(init=False)
    """[nodes]"""
    offsets_from_global: torch.Tensor = field(init=False)
    """[nodes, RELATIVE_SIZE]: the offsets of the edge from that global node."""

    def __post_init__(self) -> None:
        device = self.global_nodes.device
        self.bins = Bins.of(self.sizes, device)
        page_of_node = to_device(np.arange(len(self.sizes)).repeat(self.sizes), device)
        place_in_page = to_device(offsets_within(self.sizes), device)
        self.global_of_node = self.global_nodes[page_of_node]
        self.is_global = place_in_page == 0
        self.offsets_from_global = self.whole.offsets[page_of_node, place_in_page]


class PageAttention(nn.Module):
    """Self-attention in which every node attends to its whole page."""

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.heads
        self.dropout = config.dropout
        # The keys have no bias, since it would cancel in the softmax.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.query_bias = nn.Parameter(torch.zeros(width))
        self.value_bias = nn.Parameter(torch.zeros(width))

    def project(self, states: torch.Tensor) -> list[torch.Tensor]:
        """Gives the query, the key and the value, each as [nodes, heads, head size]."""
        query, key, value = self.qkv(states).chunk(3, dim=1)
        query = query + self.query_bias.to(key.dtype)
        value = value + self.value_bias.to(key.dtype)
        return [part.unflatten(1, (self.heads, -1)) for part in (query, key, value)]

    def forward(self, states: torch.Tensor, graph: Graph) -> torch.Tensor:
        bins = graph.bins
        query, key, value = self.project(states)
        # Several pages share a bin, so these become [bins, heads, bin length, head size].
        query = bins.fill(query).transpose(1, 2)
        key = bins.fill(key).transpose(1, 2)
        value = bins.fill(value).transpose(1, 2)
        is_same_page = bins.same_sequence()[:, None]
        dropout = self.dropout if self.training else 0.0
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_same_page, dropout)
        return bins.unpack(attended.transpose(1, 2)).flatten(1)


class GraphAttention(PageAttention):
    """A region attends to its neighbours and to the global node, which attends to the whole page.

    An edge's score is the sum of a content score and a position score, which says how its two boxes lie.
    """

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__(config)
        self.box_query = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, states: torch.Tensor, graph: Graph, box_keys: torch.Tensor | None = None) -> torch.Tensor:
        """`box_keys` is [heads, head size, RELATIVE_SIZE]. It maps an edge's offsets to its position key."""
        assert box_keys is not None
        query, key, value = self.project(states)  # each [nodes, heads, head size]
        box_query = self.box_query(query.flatten(1)).view_as(query)
        # The map is applied to the query, once for each node, instead of to each of its edges.
        box_query = torch.einsum("nhd,hdr->nhr", box_query, box_keys)  # [nodes, heads, RELATIVE_SIZE]
        region_outputs = self._attend_to_neighbours(query, box_query, key, value, graph.near)
        global_outputs = self._attend_to_pages(query, box_query, key, value, graph)
        return torch.where(graph.is_global[:, None, None], global_outputs, region_outputs).flatten(1)

    def _attend_to_neighbours(
        self, query: torch.Tensor, box_query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, edges: Edges
    ) -> torch.Tensor:
        neighbours = edges.keys.flatten()
        keys = key.index_select(0, neighbours).unflatten(0, edges.keys.shape)  # [nodes, k, heads, head size]
        values = value.index_select(0, neighbours).unflatten(0, edges.keys.shape)
        content_scores = (query[:, None] * keys).sum(-1).float()  # [nodes, k, heads]
        position_scores = edges.offsets @ box_query.mT
        scores = (content_scores + position_scores) / math.sqrt(query.shape[-1])
        scores = scores.masked_fill(~edges.is_real[..., None], -math.inf)
        weights = nn.functional.dropout(scores.softmax(1), self.dropout, self.training).to(values.dtype)
        return (weights[..., None] * values).sum(1)

    def _attend_to_pages(
        self, query: torch.Tensor, box_query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, graph: Graph
    ) -> torch.Tensor:
        """Only the global nodes' rows hold a result. Each node is the key of one edge, so nothing is padded."""
        global_of_node = graph.global_of_node
        global_query = query.float().index_select(0, global_of_node)  # [nodes, heads, head size]
        content_scores = (global_query * key).sum(-1)  # [nodes, heads]
        global_box_query = box_query.float().index_select(0, global_of_node)
        position_scores = (global_box_query * graph.offsets_from_global[:, None]).sum(-1)
        scores = (content_scores + position_scores) / math.sqrt(query.shape[-1])
        weights = nn.functional.dropout(_softmax_by_group(scores, global_of_node), self.dropout, self.training)
        weighted_values = weights[..., None] * value
        return torch.zeros_like(weighted_values).index_add(0, global_of_node, weighted_values).to(value.dtype)


def _softmax_by_group(scores: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Takes the softmax of `scores` [rows, heads] over the rows of each group.

    `groups` is [rows], and its numbers are below the count of rows.
    """
    lowest = torch.full_like(scores, -math.inf)
    maxima = lowest.scatter_reduce(0, groups[:, None].expand_as(scores), scores.detach(), "amax")
    exponentials = (scores - maxima.index_select(0, groups)).exp()
    totals = torch.zeros_like(exponentials).index_add(0, groups, exponentials)
    return exponentials / totals.index_select(0, groups)


class Block(nn.Module):
    """A post-norm BERT block."""

    def __init__(self, config: GraphDocConfig, attention: nn.Module) -> None:
        super().__init__()
        width = config.hidden_size
        self.attention = attention
        self.attention_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, config.intermediate_size),
            nn.GELU(),
            nn.Linear(config.intermediate_size, width),
        )
        self.attention_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.output_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, states: torch.Tensor, *context: object) -> torch.Tensor:
        """`context` holds the attention's other arguments."""
        attended = self.attention_output(self.attention(states, *context))
        states = self.attention_norm(states + self.dropout(attended))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))


class GraphLayer(nn.Module):
    """Mixes each node's visual features into its state through a gate, and then attends along the graph."""

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        width = config.hidden_size
        # It is made even where it is not kept. Otherwise a seed would give the later modules other weights.
        gate = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 1), nn.Sigmoid())
        self.gate = gate if config.backbone else None
        self.block = Block(config, GraphAttention(config))

    def forward(
        self, states: torch.Tensor, visual: torch.Tensor | None, graph: Graph, box_keys: torch.Tensor
    ) -> torch.Tensor:
        if self.gate and visual is not None:
            visual_share = self.gate(torch.cat([states, visual], dim=1))  # [nodes, 1]
            states = states + visual_share * (visual - states)
        return self.block(states, graph, box_keys)


class BoxKeys(nn.Module):
    """The map from an edge's offsets to its position key, which all layers share.

    Upstream has a map for each corner of a box, and they add up to this one. Their bias would cancel in the softmax.
    """

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        shape = (config.heads, config.hidden_size // config.heads, RELATIVE_SIZE)
        self.weight = nn.Parameter(torch.randn(shape) / math.sqrt(RELATIVE_SIZE))

    def forward(self) -> torch.Tensor:
        return self.weight.clone()  # ZeRO-3 frees the parameter itself when this returns
