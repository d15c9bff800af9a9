"""What the heads say about each cell of one image, and the junctions and likely pairs that follow from it."""

from dataclasses import dataclass

import torch
from torch import nn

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
        size, segments = junctions.points.new_tensor(self.lines.shape[::-1]), junctions.points[pairs]
        probes = points_along(segments * 2 / size - 1, _PROBES)
        seen = nn.functional.grid_sample(self.lines[None, None], probes[None], "bilinear", "border", False)[0, 0]
        # Long pairs outnumber short ones, and the probes miss more of their gaps.
        lengths = (segments[:, 1] - segments[:, 0]).norm(dim=1).clamp_min(1)
        return seen.amin(1).clamp_min(1e-9).log() + 0.25 * junctions.scores.log()[pairs].sum(1) - 0.6 * lengths.log()


def all_pairs(junctions: Junctions) -> torch.Tensor:
    return torch.triu_indices(len(junctions.cells), len(junctions.cells), 1, device=junctions.cells.device).T


def points_along(segments: torch.Tensor, count: int) -> torch.Tensor:
    """From [segments, 2, 2] to [segments, count, 2], ends included."""
    shares = torch.linspace(0, 1, count, device=segments.device)[:, None]
    return segments[:, :1] + shares * (segments[:, 1:] - segments[:, :1])
