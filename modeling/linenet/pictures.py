"""Draws segments, without those that only repeat a better one."""

import numpy as np
from PIL import Image, ImageDraw

_TOLERANCE = 0.01  # of the image's diagonal


def without_overlaps(segments: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Segments come best first. One that better collinear ones cover is dropped, and a covered end is trimmed."""
    tolerance, kept = _TOLERANCE * np.hypot(*size), np.empty((0, 2, 2))
    for segment in segments:
        start, way = segment[0], segment[1] - segment[0]
        collinear = np.minimum(_off_line(kept, segment[None]), _off_line(segment[None], kept)) < tolerance
        spans = np.sort((kept[collinear] - start) @ way / max(way @ way, 1e-12), axis=1)
        low, high = 0.0, 1.0
        for first, last in spans[spans[:, 0].argsort()]:
            low = max(low, last) if first <= low + 1e-6 else low
        for first, last in spans[(-spans[:, 1]).argsort()]:
            high = min(high, first) if last >= high - 1e-6 else high
        if high - low > 1e-6:
            kept = np.concatenate([kept, [[start + low * way, start + high * way]]])
    return kept


def _off_line(segments: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """How far the farther end of each segment is from the infinite line."""
    ways, ends = lines[:, 1:] - lines[:, :1], segments - lines[:, :1]
    areas = np.abs(ways[..., 0] * ends[..., 1] - ways[..., 1] * ends[..., 0]).max(1)
    return areas / np.linalg.norm(ways[:, 0], axis=1).clip(1e-12)


def draw_segments(image: Image.Image, segments: np.ndarray) -> Image.Image:
    """`segments` are in pixels."""
    picture, width = image.copy(), max(1, round(max(image.size) / 400))
    pen = ImageDraw.Draw(picture)
    for segment in segments:
        pen.line(segment.flatten().tolist(), "orange", width)
    for point in segments.reshape(-1, 2):
        pen.ellipse([*(point - width - 0.5), *(point + width + 0.5)], "cyan")
    return picture
