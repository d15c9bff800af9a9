"""What the heads say about each cell of an image, and the junctions and likely pairs that follow from it."""

from dataclasses import dataclass

import torch
from torch import nn

from modeling.host_values import to_device

_PROBES = 16  # the points along a pair at which the line map is read
_JUNCTION_EXPONENT = 0.25
_LENGTH_EXPONENT = 0.6
_NEIGHBOURS = [0, 1, 2, 3, 5, 6, 7, 8]  # a flattened 3x3 window without its centre


@dataclass
class Junctions:
    points: torch.Tensor
    """[junctions, 2]: x and y, in cells."""
    scores: torch.Tensor
    """[junctions]"""
    cells: torch.Tensor
    """[junctions]: indices into the flattened grid. They ascend, so that rounding cannot change the order."""


@dataclass
class Maps:
    """The heads' outputs for one image."""

    junctions: torch.Tensor
    """[rows, columns]: the probability that a cell holds a junction."""
    offsets: torch.Tensor
    """[2, rows, columns]: where that junction lies from the cell's centre."""
    lines: torch.Tensor
    """[rows, columns]: the probability that a segment crosses a cell."""

    def peaks(self, count: int, threshold: float = 0.0) -> Junctions:
        """Gives the best junctions that survive non-maximum suppression in a 3x3 window."""
        is_peak = self.junctions == nn.functional.max_pool2d(self.junctions[None], 3, stride=1, padding=1)[0]
        return self._best(self.junctions * is_peak, count, threshold)

    def junction_candidates(self) -> Junctions:
        """Gives the junctions that L-CNN's mAP is defined on. A cell beside an equal or better one is only damped."""
        windows = nn.functional.unfold(self.junctions[None, None], 3, padding=1)[0]  # [9, cells]
        best_neighbour = windows[_NEIGHBOURS].amax(0).view_as(self.junctions)
        damping = torch.where(best_neighbour >= self.junctions, 0.6, 1.0)
        return self._best(self.junctions * damping, count=1000, threshold=0.01)

    def _best(self, scores: torch.Tensor, count: int, threshold: float) -> Junctions:
        columns = scores.shape[1]
        best = scores.flatten().topk(min(count, scores.numel()), sorted=False)
        cells = best.indices[best.values > threshold].sort().values
        centres = torch.stack([cells % columns, cells // columns], dim=1) + 0.5
        points = centres + self.offsets.flatten(1)[:, cells].T
        return Junctions(points, scores.flatten()[cells], cells)

    def support(self, junctions: Junctions, pairs: torch.Tensor) -> torch.Tensor:
        """Gives `pair_support` for this image, as [pairs]."""
        return pair_support(self.lines[None], junctions.points[None], junctions.scores[None], pairs)[0]


@dataclass
class Peaks:
    """`Junctions` for a batch. Each image's real ones come first, and the others only fill up the row."""

    points: torch.Tensor
    """[images, count, 2]. The other three are [images, count]."""
    scores: torch.Tensor
    cells: torch.Tensor
    is_real: torch.Tensor


def find_peaks(junction_maps: torch.Tensor, offsets: torch.Tensor, limits: list[int]) -> Peaks:
    """Does `Maps.peaks` for a batch, with a limit for each image, and without waiting for the device to count them."""
    _, rows, columns = junction_maps.shape
    is_peak = junction_maps == nn.functional.max_pool2d(junction_maps[:, None], 3, stride=1, padding=1)[:, 0]
    all_scores = (junction_maps * is_peak).flatten(1)  # [images, cells]
    # Flat parts of an image tie. A stable sort breaks ties alike in every batch, which topk does not.
    best_cells = all_scores.argsort(dim=1, descending=True, stable=True)[:, : max(limits)]  # [images, count]
    ranks = torch.arange(best_cells.shape[1], device=best_cells.device)
    is_within_limit = ranks < to_device(limits, ranks.device)[:, None]
    is_kept = (all_scores.gather(1, best_cells) > 0) & is_within_limit

    # The kept cells go first, in ascending order.
    order = best_cells.where(is_kept, rows * columns).argsort(dim=1, stable=True)
    cells = best_cells.gather(1, order)
    centres = torch.stack([cells % columns, cells // columns], dim=2) + 0.5
    cell_offsets = offsets.flatten(2).gather(2, cells[:, None].expand(-1, 2, -1)).mT  # [images, count, 2]
    return Peaks(centres + cell_offsets, all_scores.gather(1, cells), cells, is_kept.gather(1, order))


def pair_support(
    line_maps: torch.Tensor, points: torch.Tensor, scores: torch.Tensor, pairs: torch.Tensor
) -> torch.Tensor:
    """Gives a cheap guess at whether each pair of junctions is a segment, as logarithms [images, pairs].

    It rests on the weakest point of the line map along the pair. `pairs` is [pairs, 2], and the same for all images.
    """
    images, rows, columns = line_maps.shape
    segments = points[:, pairs]  # [images, pairs, 2, 2]
    size = to_device([columns, rows], points.device, points.dtype)
    normalised_segments = segments.flatten(0, 1) * 2 / size - 1  # from -1 to 1, as `grid_sample` wants them
    probes = points_along(normalised_segments, _PROBES).view(images, len(pairs), _PROBES, 2)
    line_scores = nn.functional.grid_sample(line_maps[:, None], probes, padding_mode="border", align_corners=False)
    weakest_line_score = line_scores[:, 0].amin(2).clamp_min(1e-9)
    junction_log_scores = scores.log()[:, pairs].sum(2)
    # Long pairs are penalised, since they outnumber short ones and the probes miss more of their gaps.
    lengths = (segments[:, :, 1] - segments[:, :, 0]).norm(dim=2).clamp_min(1)
    return weakest_line_score.log() + _JUNCTION_EXPONENT * junction_log_scores - _LENGTH_EXPONENT * lengths.log()


def all_pairs(junctions: Junctions) -> torch.Tensor:
    """Gives [pairs, 2], with the lower index first."""
    count = len(junctions.cells)
    return torch.triu_indices(count, count, 1, device=junctions.cells.device).T


def points_along(segments: torch.Tensor, count: int) -> torch.Tensor:
    """Gives evenly spaced points [segments, count, 2] on `segments` [segments, 2, 2]. The ends are among them."""
    shares = torch.linspace(0, 1, count, device=segments.device)[:, None]
    return segments[:, :1] + shares * (segments[:, 1:] - segments[:, :1])
