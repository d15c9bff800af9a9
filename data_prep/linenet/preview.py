"""Shows a prepared image as a person can check it."""

from typing import Any

import numpy as np

from data_prep.linenet.collator import segments_of
from data_prep.linenet.drawing import draw_segments
from data_prep.linenet.targets import clipped
from data_prep.pictures import images

_LONGEST_SIDE = 800


def show_image(row: dict[str, Any]) -> dict[str, Any]:
    """Draws the segments on the pixels that the model gets, in the original's shape. Lists them in its pixels."""
    image = images.decode(row["image"])
    size = np.array(row.get("size") or image.size)
    shown_width, shown_height = (size * min(1, _LONGEST_SIDE / size.max())).round().clip(min=1).astype(int).tolist()
    picture = images.resized(image, shown_width, shown_height)
    segments = clipped(segments_of(row))  # [segments, 2, 2], in shares of the image
    return {
        "segments": (segments * size).reshape(-1, 4).round(2).tolist(),
        "image": draw_segments(picture, segments * picture.size),
    }
