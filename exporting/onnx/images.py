"""Pillow's bilinear resizing as tensor operations, so that an ONNX graph takes any image.

The result is the same to the last bit, except where Pillow swaps its two passes, as it may for a tall image that
shrinks. A value can then be off by 1.
"""

from typing import Any

import torch

Size = Any  # a whole number, or the symbol for one while a graph is traced
_PRECISION = 2**22  # Pillow's weights are whole numbers at this scale.


def resized(image: torch.Tensor, width: Size, height: Size) -> torch.Tensor:
    """From bytes [rows, columns, 3] to bytes [height, width, 3]. Like Pillow, this rounds after each of two passes."""
    columns = _resample(image.permute(1, 0, 2), width)
    return _resample(columns.permute(1, 0, 2), height)


def _resample(values: torch.Tensor, size: Size) -> torch.Tensor:
    """Resizes the first axis with a triangle filter, which widens when the image shrinks."""
    sources = torch.arange(values.shape[0], dtype=torch.float64) + 0.5
    targets = torch.arange(size, dtype=torch.float64) + 0.5
    scale = (sources[-1] + 0.5) / (targets[-1] + 0.5)
    distances = (sources - targets[:, None] * scale).abs() / scale.clamp_min(1)  # [size, sources]
    weights = (1 - distances).clamp_min(0)
    weights = (weights / weights.sum(1, keepdim=True) * _PRECISION + 0.5).floor()
    sums = weights @ values.flatten(1).double()
    return (sums / _PRECISION + 0.5).floor().clamp(0, 255).to(torch.uint8).view(size, values.shape[1], 3)


def size_of(image: torch.Tensor) -> torch.Tensor:
    """The width and the height, as a tensor."""
    return torch.stack([torch.scalar_tensor(image.shape[axis], dtype=torch.float64) for axis in (1, 0)])
