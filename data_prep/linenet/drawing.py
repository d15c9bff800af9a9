"""Draws segments, without those that only repeat a better one."""

import numpy as np
from PIL import Image, ImageDraw

_TOLERANCE = 0.01  # of the image's diagonal
_EPSILON = 1e-6


def without_overlaps(segments: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Segments come best first. One that better collinear ones cover is dropped, and a covered end is trimmed."""
    tolerance = _TOLERANCE * np.hypot(*size)
    kept = np.empty((0, 2, 2))
    for segment in segments:
        start = segment[0]
        direction = segment[1] - segment[0]
        is_collinear = np.minimum(_off_line(kept, segment[None]), _off_line(segment[None], kept)) < tolerance
        # Along this segment, 0 is its start and 1 is its end.
        spans = np.sort((kept[is_collinear] - start) @ direction / max(direction @ direction, 1e-12), axis=1)
        low, high = _uncovered_part(spans)
        if high - low > _EPSILON:
            kept = np.concatenate([kept, [[start + low * direction, start + high * direction]]])
    return kept


def _uncovered_part(spans: np.ndarray) -> tuple[float, float]:
    """Gives what is left from 0 to 1 when the `spans` [spans, 2] that cover either end are taken away."""
    low = 0.0
    for first, last in spans[spans[:, 0].argsort()]:
        if first <= low + _EPSILON:
            low = max(low, last)
    high = 1.0
    for first, last in spans[(-spans[:, 1]).argsort()]:
        if last >= high - _EPSILON:
            high = min(high, first)
    return low, high


def _off_line(segments: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Gives how far the farther end of each segment is from the infinite line."""
    directions = lines[:, 1:] - lines[:, :1]
    ends = segments - lines[:, :1]
    areas = np.abs(directions[..., 0] * ends[..., 1] - directions[..., 1] * ends[..., 0]).max(1)
    return areas / np.linalg.norm(directions[:, 0], axis=1).clip(1e-12)


def draw_segments(image: Image.Image, segments: np.ndarray) -> Image.Image:
    """`segments` are in pixels."""
    picture = image.copy()
    width = max(1, round(max(image.size) / 400))
    pen = ImageDraw.Draw(picture)
    for segment in segments:
        pen.line(segment.flatten().tolist(), "orange", width)
    for point in segments.reshape(-1, 2):
        pen.ellipse([*(point - width - 0.5), *(point + width + 0.5)], "cyan")
    return picture
