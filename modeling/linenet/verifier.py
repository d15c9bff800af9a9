"""Line-of-interest pooling, and the network that says whether a candidate is a segment."""

import numpy as np
import torch
from torch import nn

from modeling.host_values import to_device
from modeling.linenet.config import LineNetConfig
from modeling.linenet.maps import points_along

CHUNK = 1024
"""Detection verifies this many candidates at a time."""
_GEOMETRY_FEATURES = 6  # a candidate's two ends and its direction


def pool_lines(
    features: torch.Tensor, segments: torch.Tensor, images: torch.Tensor, points: int, bins: int
) -> torch.Tensor:
    """Samples the features at `points` along each segment, and takes their maximum in each of `bins` parts.

    `features` is [images, rows, columns, channels], `segments` is [segments, 2, 2], and `images` says which image
    each segment is on. The result is [segments, bins, channels].
    """
    _, rows, columns, channels = features.shape
    last_cell = to_device([columns - 1, rows - 1], segments.device, segments.dtype)
    # A cell's features stand for its centre, which is half a cell from its corner.
    positions = (points_along(segments, points) - 0.5).clamp_min(0).minimum(last_cell)  # [segments, points, 2]
    cell_before = positions.floor()
    cell_after = (cell_before + 1).minimum(last_cell)
    fraction = positions - cell_before

    # These four are [segments, points, 2], for the cell before a point and the cell after it.
    x, y = torch.stack([cell_before, cell_after], dim=-1).long().unbind(2)
    x_weights, y_weights = torch.stack([1 - fraction, fraction], dim=-1).unbind(2)
    # These two are [segments, points, 2, 2], for the four cells around a point.
    cells = (images[:, None, None, None] * rows + y[..., None]) * columns + x[..., None, :]
    weights = y_weights[..., None] * x_weights[..., None, :]
    # This is bilinear sampling as a weighted sum of four rows, which never holds the four copies.
    sampled = nn.functional.embedding_bag(
        cells.view(-1, 4), features.reshape(-1, channels), mode="sum", per_sample_weights=weights.view(-1, 4)
    )
    return sampled.view(-1, bins, points // bins, channels).max(2).values


class Verifier(nn.Module):
    """Three linear layers over a candidate's pooled features.

    It holds their parameters and not the modules. ZeRO-3 hangs if ranks call a module a different number of times,
    as they would with chunks.
    """

    def __init__(self, config: LineNetConfig) -> None:
        super().__init__()
        self.config = config
        first = nn.Linear(config.dim_loi * config.n_pts1 + _GEOMETRY_FEATURES, config.dim_fc)
        second = nn.Linear(config.dim_fc, config.dim_fc)
        last = nn.Linear(config.dim_fc, 1)
        self.weight1 = first.weight
        self.weight2 = second.weight
        self.weight3 = last.weight
        self.bias1 = first.bias
        self.bias2 = second.bias
        self.bias3 = last.bias

    def forward(self, features: torch.Tensor, candidates: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
        """Gives one flat tensor with a logit for each candidate.

        `features` is [images, channels, rows, columns]. `candidates` is [images, count, 2, 2], or a list that has
        [count, 2, 2] for each image.
        """
        features = features.permute(0, 2, 3, 1).float().contiguous()
        if isinstance(candidates, torch.Tensor):
            segments = candidates.flatten(0, 1)
            counts = [candidates.shape[1]] * len(candidates)
        else:
            segments = torch.cat(candidates)
            counts = [len(of_image) for of_image in candidates]
        images = to_device(np.arange(len(counts)).repeat(counts), segments.device)
        # Chunks save no memory in training, where the backward pass keeps all of them.
        chunk_size = max(len(segments), 1) if torch.is_grad_enabled() else CHUNK
        logits = []
        for chunk_segments, chunk_images in zip(segments.split(chunk_size), images.split(chunk_size), strict=True):
            logits.append(self._score(features, chunk_segments, chunk_images))
        return torch.cat(logits)

    def _score(self, features: torch.Tensor, segments: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        config = self.config
        pooled = pool_lines(features, segments, images, config.n_pts0, config.n_pts1)
        # `use_cood` and `use_slop` are L-CNN's factors, with which 0 hides these inputs.
        ends = segments / to_device(config.extent, segments.device, segments.dtype) * config.use_cood
        direction = nn.functional.normalize(segments[:, 1] - segments[:, 0], dim=1) * config.use_slop
        hidden = torch.cat([pooled.flatten(1), ends.flatten(1), direction], dim=1)
        hidden = nn.functional.linear(hidden, self.weight1, self.bias1).relu_()
        hidden = nn.functional.linear(hidden, self.weight2, self.bias2).relu_()
        return nn.functional.linear(hidden, self.weight3, self.bias3)[:, 0].float()
