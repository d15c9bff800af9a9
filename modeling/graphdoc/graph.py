"""Joins pages into one list of nodes, without padding, and finds what each node attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from modeling.graphdoc.config import FRAME

_FREQUENCIES = 12
RELATIVE_SIZE = 4 * 2 * _FREQUENCIES


@dataclass
class PageInputs:
    boxes: torch.Tensor
    """[regions, 4] as x1, y1, x2, y2 in the frame."""
    sentences: torch.Tensor
    image: torch.Tensor | None = None


def nearest_regions(boxes: torch.Tensor, sentences: torch.Tensor, count: int) -> torch.Tensor:
    """[regions, at most count], itself first. Ties go by box and text, so that the regions' order does not matter."""
    order = sentences.double().mv(torch.arange(sentences.shape[1]).double().cos()).argsort(stable=True)
    for column in boxes.T:
        order = order[column[order].argsort(stable=True)]
    x, y = (boxes[:, :2] + boxes[:, 2:]).T
    distances = ((x[:, None] - x) ** 2 + (y[:, None] - y) ** 2).fill_diagonal_(-1)
    return (distances * len(boxes) + order.argsort()).topk(min(count, len(boxes)), largest=False).indices


def pack(pages: Sequence[PageInputs], neighbours: int) -> dict[str, Any]:
    """Each page gives its global node and then its regions. In the two tables of nodes to read, -1 is none."""
    sizes = [len(page.boxes) + 1 for page in pages]
    starts = torch.tensor([0, *sizes[:-1]]).cumsum(0)
    near, whole = torch.full((sum(sizes), min(neighbours, max(sizes))), -1), torch.full((len(pages), max(sizes)), -1)
    for index, (page, start, size) in enumerate(zip(pages, starts.tolist(), sizes, strict=True)):
        nearest = nearest_regions(page.boxes, page.sentences, neighbours - 1)
        near[start : start + size, 0] = start
        near[start + 1 : start + size, 1 : 1 + nearest.shape[1]] = start + 1 + nearest
        whole[index, :size] = torch.arange(start, start + size)
    batch = {
        "sizes": sizes,
        "global_nodes": starts,
        "page_of_node": torch.repeat_interleave(torch.tensor(sizes)),
        "near": near,
        "whole": whole,
        "boxes": with_global_nodes([page.boxes for page in pages], torch.tensor([0, 0, FRAME, FRAME])),
        "sentences": with_global_nodes([page.sentences for page in pages], 0),
    }
    images = [page.image for page in pages if page.image is not None]
    return {**batch, "images": torch.stack(images)} if images else batch


def with_global_nodes(by_page: Sequence[torch.Tensor], value: torch.Tensor | int) -> torch.Tensor:
    first = by_page[0].new_zeros(1, *by_page[0].shape[1:]).add(value).to(by_page[0].dtype)
    return torch.cat([part for regions in by_page for part in (first, regions)])


@dataclass
class Edges:
    keys: torch.Tensor
    """[queries, k]"""
    is_real: torch.Tensor
    offsets: torch.Tensor
    """Sinusoids of the four signed differences between the boxes, [queries, k, RELATIVE_SIZE]."""

    @classmethod
    def of(cls, query_boxes: torch.Tensor, keys: torch.Tensor, boxes: torch.Tensor) -> "Edges":
        differences = query_boxes[:, None] - boxes[keys.clamp_min(0)]
        rates = 10000 ** -torch.linspace(0, 1, _FREQUENCIES, device=boxes.device)
        angles = torch.arange(-FRAME, FRAME + 1, device=boxes.device)[:, None] * rates
        table = torch.cat([angles.sin(), angles.cos()], dim=1)
        return cls(keys.clamp_min(0), keys >= 0, torch.nn.functional.embedding(differences + FRAME, table).flatten(2))
