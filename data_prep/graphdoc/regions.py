"""A page's text regions, whatever file they came from."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from data_prep.label_files import coordinates
from data_prep.rows import BadRow
from modeling.graphdoc.config import OTHER

Box = tuple[float, float, float, float]
_CORNER_KEYS = [f"{axis}{corner}" for corner in "1234" for axis in "xy"]


@dataclass
class Region:
    text: str
    box: Box
    """x1, y1, x2, y2 in pixels, as written."""
    label: str | None = None
    words: list["Region"] = field(default_factory=list)


@dataclass
class Ocr:
    regions: list[Region]
    size: tuple[float, float] | None = None
    """Of the picture that the boxes are on, if the file says."""
    notes: list[str] = field(default_factory=list)


def class_name(written: Any) -> str:
    name = " ".join(str(written).lower().split())
    return OTHER if name == "o" else name


def as_box(value: Any) -> Box:
    """Two corners as they are, or the hull of more."""
    if isinstance(value, dict):
        value = [value[key] for key in _CORNER_KEYS if key in value]
    numbers = coordinates(value, "a box").flatten()
    if len(numbers) < 4 or len(numbers) % 2:
        raise BadRow(f"a box must be [x1, y1, x2, y2] or a list of corners, not {str(value)[:60]}")
    points = numbers.reshape(-1, 2)
    x1, y1, x2, y2 = (numbers if len(points) == 2 else np.concatenate([points.min(0), points.max(0)])).tolist()
    return x1, y1, x2, y2


def joined(words: list[Region], label: str | None = None) -> Region:
    corners = np.array([word.box for word in words]).reshape(-1, 2)
    x1, y1, x2, y2 = np.concatenate([corners.min(0), corners.max(0)]).tolist()
    return Region(" ".join(word.text for word in words if word.text), (x1, y1, x2, y2), label, words)


def mended_boxes(regions: list[Region], size: tuple[float, float]) -> tuple[np.ndarray, int]:
    """With their corners in order and on the page, and how many needed that."""
    written = np.array([region.box for region in regions]).reshape(-1, 2, 2)
    if len(written) > 1 and 0 < written.max() <= 1.01:
        raise BadRow("all its boxes lie within one pixel. They must be in pixels, not shares of the page")
    boxes = np.sort(written, axis=1).clip(0, size)
    if len(written) >= 4 and (written[:, 1] < written[:, 0]).any(1).mean() > 0.5:
        raise BadRow("most of its boxes are inverted. They must be [x1, y1, x2, y2], not a corner and a size")
    return boxes.reshape(-1, 4), int((boxes != written).any((1, 2)).sum())
