"""Joins pages into one list of nodes, without padding, and finds what each node attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from modeling.graphdoc.config import FRAME

_FREQUENCIES = 12
RELATIVE_SIZE = 4 * 2 * _FREQUENCIES
"""An edge is described by a sine and a cosine at each frequency, for each of a box's four coordinates."""


@dataclass
class PageInputs:
    boxes: torch.Tensor
    """[regions, 4] as x1, y1, x2, y2 in the frame."""
    sentences: torch.Tensor
    """[regions, sentence size]"""
    image: torch.Tensor | None = None
    """[height, width, 3]"""


def nearest_regions(boxes: torch.Tensor, sentences: torch.Tensor, count: int) -> torch.Tensor:
    """Gives each region's nearest regions as [regions, at most count]. The first is the region itself."""
    regions = len(boxes)
    x, y = (boxes[:, :2] + boxes[:, 2:]).T  # twice the centres, which keeps them whole numbers
    distances = (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2  # [regions, regions]
    distances.fill_diagonal_(-1)
    untied_distances = distances * regions + ranks_by_content(boxes, sentences)
    return untied_distances.topk(min(count, regions), largest=False).indices


def ranks_by_content(boxes: torch.Tensor, sentences: torch.Tensor) -> torch.Tensor:
    """Ranks the regions by box and then by text. Ties are broken by this, so that their order does not matter."""
    fixed_direction = torch.arange(sentences.shape[1]).double().cos()
    order = sentences.double().mv(fixed_direction).argsort(stable=True)
    for coordinate in boxes.T:
        order = order[coordinate[order].argsort(stable=True)]
    return order.argsort()


def pack(pages: Sequence[PageInputs], neighbours: int) -> dict[str, Any]:
    """Lays the pages' nodes end to end: first a page's global node, and then its regions.

    The batch has two tables of the nodes to attend to, which are padded with -1. `near` is [nodes, neighbours], and
    holds a region's global node and its nearest regions. `whole` is [pages, most nodes], and holds all of a page.
    """
    sizes = [len(page.boxes) + 1 for page in pages]
    global_nodes = torch.tensor([0, *sizes[:-1]]).cumsum(0)
    near = torch.full((sum(sizes), min(neighbours, max(sizes))), -1)
    whole = torch.full((len(pages), max(sizes)), -1)
    for index, start in enumerate(global_nodes.tolist()):
        stop = start + sizes[index]
        first_region = start + 1
        nearest = nearest_regions(pages[index].boxes, pages[index].sentences, neighbours - 1)
        near[start:stop, 0] = start
        near[first_region:stop, 1 : 1 + nearest.shape[1]] = first_region + nearest
        whole[index, : sizes[index]] = torch.arange(start, stop)

    whole_page_box = torch.tensor([0, 0, FRAME, FRAME])
    batch = {
        "sizes": sizes,
        "global_nodes": global_nodes,  # [pages]
        "page_of_node": torch.repeat_interleave(torch.tensor(sizes)),  # [nodes]
        "near": near,
        "whole": whole,
        "boxes": with_global_nodes([page.boxes for page in pages], whole_page_box),  # [nodes, 4]
        "sentences": with_global_nodes([page.sentences for page in pages], 0),  # [nodes, sentence size]
    }
    images = [page.image for page in pages if page.image is not None]
    if images:
        batch["images"] = torch.stack(images)
    return batch


def link_candidates(pages: Sequence[PageInputs], count: int) -> torch.Tensor:
    """Gives each node of `pack` the nearest other regions of its page, as [nodes, at most count], padded with -1."""
    sizes = [len(page.boxes) + 1 for page in pages]
    candidates = torch.full((sum(sizes), max(min(count, max(sizes) - 2), 1)), -1)
    first_region = 1
    for page, size in zip(pages, sizes, strict=True):
        others = nearest_regions(page.boxes, page.sentences, count + 1)[:, 1:]
        candidates[first_region : first_region + len(others), : others.shape[1]] = first_region + others
        first_region += size
    return candidates


def with_global_nodes(by_page: Sequence[torch.Tensor], value: torch.Tensor | int) -> torch.Tensor:
    """Joins each page's [regions, ...] into [nodes, ...], with `value` in the rows of the global nodes."""
    first_page = by_page[0]
    global_row = first_page.new_zeros(1, *first_page.shape[1:]).add(value).to(first_page.dtype)
    parts = []
    for regions in by_page:
        parts += [global_row, regions]
    return torch.cat(parts)


@dataclass
class Edges:
    """The nodes that each query attends to, and where they lie from it."""

    keys: torch.Tensor
    """[queries, k]: indices of nodes."""
    is_real: torch.Tensor
    """[queries, k]: False for padding."""
    offsets: torch.Tensor
    """[queries, k, RELATIVE_SIZE]: sinusoids of the four signed differences between the two boxes."""

    @classmethod
    def of(cls, query_boxes: torch.Tensor, keys: torch.Tensor, boxes: torch.Tensor) -> "Edges":
        """`keys` is one of the tables of `pack`, and `boxes` are those of all nodes."""
        key_nodes = keys.clamp_min(0)
        differences = query_boxes[:, None] - boxes[key_nodes]  # [queries, k, 4], from -FRAME to FRAME
        frequencies = 10000 ** -torch.linspace(0, 1, _FREQUENCIES, device=boxes.device)
        angles = torch.arange(-FRAME, FRAME + 1, device=boxes.device)[:, None] * frequencies
        sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)  # a row for each possible difference
        offsets = nn.functional.embedding(differences + FRAME, sinusoids).flatten(2)
        return cls(key_nodes, keys >= 0, offsets)
