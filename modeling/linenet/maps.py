"""What the heads say about each cell of an image, and the junctions and likely pairs that follow from it."""

from dataclasses import dataclass

import torch
from torch import nn

from modeling.host_values import to_device

_PROBES = 16


@dataclass
class Junctions:
    points: torch.Tensor
    scores: torch.Tensor
    cells: torch.Tensor
    """Indices into the flattened grid, ascending: the order does not hang on rounding."""


@dataclass
class Maps:
    junctions: torch.Tensor
    """Probabilities, [rows, columns]."""
    offsets: torch.Tensor
    """From the cell's centre, [2, rows, columns]."""
    lines: torch.Tensor

    def peaks(self, count: int, threshold: float = 0.0) -> Junctions:
        is_peak = self.junctions == nn.functional.max_pool2d(self.junctions[None], 3, 1, 1)[0]
        return self._best(self.junctions * is_peak, count, threshold)

    def junction_candidates(self) -> Junctions:
        """Those that junction mAP is defined on: a cell beside an equal or better one is damped, not dropped."""
        windows = nn.functional.unfold(self.junctions[None, None], 3, padding=1)[0]
        best_neighbour = windows[[0, 1, 2, 3, 5, 6, 7, 8]].amax(0).view_as(self.junctions)
        return self._best(self.junctions * torch.where(best_neighbour >= self.junctions, 0.6, 1.0), 1000, 0.01)

    def _best(self, scores: torch.Tensor, count: int, threshold: float) -> Junctions:
        best = scores.flatten().topk(min(count, scores.numel()), sorted=False)
        cells = best.indices[best.values > threshold].sort().values
        corners = torch.stack([cells % scores.shape[1], cells // scores.shape[1]], dim=1)
        return Junctions(corners + 0.5 + self.offsets.flatten(1)[:, cells].T, scores.flatten()[cells], cells)

    def support(self, junctions: Junctions, pairs: torch.Tensor) -> torch.Tensor:
        """A cheap guess at each pair, as a logarithm: from the weakest point of the line map along it."""
        return pair_support(self.lines[None], junctions.points[None], junctions.scores[None], pairs)[0]


@dataclass
class Peaks:
    """`Junctions` for a batch. Each image's real ones come first, and the others only fill up the row."""

    points: torch.Tensor
    """[images, count, 2]"""
    scores: torch.Tensor
    cells: torch.Tensor
    is_real: torch.Tensor


def find_peaks(junction_maps: torch.Tensor, offsets: torch.Tensor, limits: list[int]) -> Peaks:
    """`Maps.peaks` for a batch, with a limit for each image, and without waiting for the device to count them."""
    _, rows, columns = junction_maps.shape
    is_peak = junction_maps == nn.functional.max_pool2d(junction_maps[:, None], 3, 1, 1)[:, 0]
    all_scores = (junction_maps * is_peak).flatten(1)
    # Flat parts of an image tie. A stable sort breaks ties alike in every batch, which topk does not.
    best_cells = all_scores.argsort(dim=1, descending=True, stable=True)[:, : max(limits)]
    ranks = torch.arange(best_cells.shape[1], device=best_cells.device)
    is_kept = (all_scores.gather(1, best_cells) > 0) & (ranks < to_device(limits, ranks.device)[:, None])

    order = best_cells.where(is_kept, rows * columns).argsort(dim=1, stable=True)
    cells = best_cells.gather(1, order)
    corners = torch.stack([cells % columns, cells // columns], dim=2)
    points = corners + 0.5 + offsets.flatten(2).gather(2, cells[:, None].expand(-1, 2, -1)).mT
    return Peaks(points, all_scores.gather(1, cells), cells, is_kept.gather(1, order))


def pair_support(
    line_maps: torch.Tensor, points: torch.Tensor, scores: torch.Tensor, pairs: torch.Tensor
) -> torch.Tensor:
    """`Maps.support` as [images, pairs], for the same pairs of indices into each image's junctions."""
    images, rows, columns = line_maps.shape
    segments = points[:, pairs]  # [images, pairs, 2, 2]
    size = to_device([columns, rows], points.device, points.dtype)
    probes = points_along(segments.flatten(0, 1) * 2 / size - 1, _PROBES).view(images, len(pairs), _PROBES, 2)
    seen = nn.functional.grid_sample(line_maps[:, None], probes, "bilinear", "border", False)[:, 0]
    # Long pairs outnumber short ones, and the probes miss more of their gaps.
    lengths = (segments[:, :, 1] - segments[:, :, 0]).norm(dim=2).clamp_min(1)
    return seen.amin(2).clamp_min(1e-9).log() + 0.25 * scores.log()[:, pairs].sum(2) - 0.6 * lengths.log()


def all_pairs(junctions: Junctions) -> torch.Tensor:
    return torch.triu_indices(len(junctions.cells), len(junctions.cells), 1, device=junctions.cells.device).T


def points_along(segments: torch.Tensor, count: int) -> torch.Tensor:
    """From [segments, 2, 2] to [segments, count, 2], ends included."""
    shares = torch.linspace(0, 1, count, device=segments.device)[:, None]
    return segments[:, :1] + shares * (segments[:, 1:] - segments[:, :1])
