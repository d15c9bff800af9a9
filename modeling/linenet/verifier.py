"""Line-of-interest pooling, and the network that says whether a candidate is a segment."""

import numpy as np
import torch
from torch import nn

from modeling.host_values import to_device
from modeling.linenet.config import LineNetConfig
from modeling.linenet.maps import points_along

CHUNK = 1024
_GEOMETRY = 6


def pool_lines(
    features: torch.Tensor, segments: torch.Tensor, images: torch.Tensor, points: int, bins: int
) -> torch.Tensor:
    """[segments, bins, channels], from features as [images, rows, columns, channels]."""
    _, rows, columns, channels = features.shape
    last = to_device([columns - 1, rows - 1], segments.device, segments.dtype)
    positions = (points_along(segments, points) - 0.5).clamp_min(0).minimum(last)
    low = positions.floor()
    x, y = torch.stack([low, (low + 1).minimum(last)], dim=-1).long().unbind(2)
    along_x, along_y = torch.stack([1 - (positions - low), positions - low], dim=-1).unbind(2)
    cells = (images[:, None, None, None] * rows + y[..., None]) * columns + x[..., None, :]
    weights = along_y[..., None] * along_x[..., None, :]
    # Bilinear sampling as a weighted sum of four rows, which never holds the four copies.
    sampled = nn.functional.embedding_bag(
        cells.view(-1, 4), features.reshape(-1, channels), mode="sum", per_sample_weights=weights.view(-1, 4)
    )
    return sampled.view(-1, bins, points // bins, channels).max(2).values


class Verifier(nn.Module):
    """Has no modules of its own: ZeRO-3 hangs if ranks call one a different number of times, as chunks would."""

    def __init__(self, config: LineNetConfig) -> None:
        super().__init__()
        self.config = config
        sizes = (config.dim_loi * config.n_pts1 + _GEOMETRY, config.dim_fc, config.dim_fc, 1)
        first, second, last = map(nn.Linear, sizes, sizes[1:])
        self.weight1, self.weight2, self.weight3 = first.weight, second.weight, last.weight
        self.bias1, self.bias2, self.bias3 = first.bias, second.bias, last.bias

    def forward(self, features: torch.Tensor, candidates: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
        """A flat list of logits, for candidates as [images, count, 2, 2] or as [count, 2, 2] for each image."""
        features = features.permute(0, 2, 3, 1).float().contiguous()
        if isinstance(candidates, torch.Tensor):
            segments = candidates.flatten(0, 1)
            counts = [candidates.shape[1]] * len(candidates)
        else:
            segments = torch.cat(candidates)
            counts = [len(of_image) for of_image in candidates]
        images = to_device(np.arange(len(counts)).repeat(counts), segments.device)
        size = max(len(segments), 1) if torch.is_grad_enabled() else CHUNK  # chunks would not shrink a graph
        return torch.cat(
            [self._score(features, *chunk) for chunk in zip(segments.split(size), images.split(size), strict=True)]
        )

    def _score(self, features: torch.Tensor, segments: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        config = self.config
        pooled = pool_lines(features, segments, images, config.n_pts0, config.n_pts1)
        ends = segments / to_device(config.extent, segments.device, segments.dtype) * config.use_cood
        direction = nn.functional.normalize(segments[:, 1] - segments[:, 0], dim=1) * config.use_slop
        hidden = torch.cat([pooled.flatten(1), ends.flatten(1), direction], dim=1)
        hidden = nn.functional.linear(hidden, self.weight1, self.bias1).relu_()
        hidden = nn.functional.linear(hidden, self.weight2, self.bias2).relu_()
        return nn.functional.linear(hidden, self.weight3, self.bias3)[:, 0].float()
