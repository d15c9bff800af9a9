"""What the readers of pictures' labels share: coordinates and sizes, checked."""

from typing import Any

import numpy as np

from data_prep.rows import BadRow

_LARGEST_COORDINATE = 1e7


def coordinates(value: Any, what: str) -> np.ndarray:
    """Nested lists of numbers, as floats."""
    try:
        numbers = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(np.nan)
    if numbers.ndim == 0 or not (np.abs(numbers) < _LARGEST_COORDINATE).all():
        raise BadRow(f"{what} must be a list of finite numbers, not {str(value)[:60]}")
    return numbers


def stated_size(width: Any, height: Any) -> tuple[float, float] | None:
    if not width or not height:
        return None
    size = coordinates([width, height], "the width and height")
    if size.shape != (2,) or (size <= 0).any():
        raise BadRow(f"a picture cannot be {width} by {height}")
    return float(size[0]), float(size[1])
