"""The unit of the coordinates in a label file.

Few files state it, and it is never guessed: coordinates are pixels unless a flag says otherwise. But labels in
another unit would train without any sign of trouble. So they are laid over the picture in each unit, and are refused
if they follow its edges far better in another unit than in pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from data_prep.rows import BadRow

Units = Literal["pixels", "fractions", "percent", "thousandths"]
Size = tuple[float, float]
Draw = Callable[[ImageDraw.ImageDraw, list[float]], None]
_FULL_SCALE = {"fractions": 1, "percent": 100, "thousandths": 1000}
_TOLERANCE = 1.01
_THUMBNAIL = 384
_LEAST_FIT = 0.12
_MANY_LABELS = 10
_SLIGHTLY_BETTER = 1.1


def labelled_extent(units: Units | None, size: Size) -> Size:
    """Gives the coordinates of the bottom right corner of a picture of this size."""
    if units is None or units == "pixels":
        return size
    return _FULL_SCALE[units], _FULL_SCALE[units]


@dataclass(frozen=True)
class UnitCheck:
    what: str
    """The labels' name in messages, such as `boxes`."""
    flag: str
    draw: Draw
    """Marks the pixels that a label [x1, y1, x2, y2] should find edges in."""

    def doubts(self, labels: np.ndarray, image: Image.Image, size: Size, units: Units | None) -> list[str]:
        """Refuses `labels` [count, 2, 2] that are clearly in another unit, and gives the lesser doubts.

        `size` is that of the picture that they were drawn on.
        """
        if len(labels) == 0:
            return []
        largest = np.abs(labels).max()
        if units is not None:
            if units != "pixels" and largest > 1.5 * _FULL_SCALE[units]:
                raise BadRow(f"its {self.what} reach {largest:g}, which does not fit {self.flag} {units}")
            return []
        if 0 < largest <= _TOLERANCE:
            raise BadRow(
                f"all its {self.what} lie within one pixel. They are read as pixels, not shares of the image, "
                f"unless you give {self.flag} fractions"
            )

        other_units: list[Units] = ["percent", "thousandths"]
        other_units = [unit for unit in other_units if largest <= _TOLERANCE * _FULL_SCALE[unit]]
        if not other_units:
            return []
        edges = _edges(image)
        fit_in_pixels = self._fit(labels / size, edges)
        # A few labels may land on something by chance, so they must fit by a wider margin.
        if len(labels) >= _MANY_LABELS:
            convincing_fit = max(_LEAST_FIT, 1.4 * fit_in_pixels)
        else:
            convincing_fit = max(2 * _LEAST_FIT, 3 * fit_in_pixels)
        for unit in other_units:
            fit = self._fit(labels / _FULL_SCALE[unit], edges)
            doubt = (
                f"its {self.what} fit the image better as {unit} of its width and height than as pixels. "
                f"Give {self.flag} {unit}, or {self.flag} pixels to keep them as they are"
            )
            if fit > convincing_fit:
                raise BadRow(doubt)
            if fit > max(_LEAST_FIT, _SLIGHTLY_BETTER * fit_in_pixels):
                return [doubt]
        smallest_unit = other_units[0]
        if min(size) >= 1.5 * _FULL_SCALE[smallest_unit] and fit_in_pixels < _LEAST_FIT:
            return [
                f"all its {self.what} lie in the image's top left {_FULL_SCALE[smallest_unit]} pixels. "
                f"If they are {smallest_unit} of its width and height, give {self.flag} {smallest_unit}, "
                f"and otherwise {self.flag} pixels"
            ]
        return []

    def _fit(self, shares: np.ndarray, edges: np.ndarray) -> float:
        """Gives the correlation between the picture's edges and the labels, which are in shares of its size."""
        mask = Image.new("L", (_THUMBNAIL, _THUMBNAIL))
        pen = ImageDraw.Draw(mask)
        for label in (shares.clip(-1, 2) * _THUMBNAIL).reshape(-1, 4).tolist():
            self.draw(pen, label)
        marked = np.asarray(mask, dtype=np.float32)
        spread = marked.std() * edges.std()
        if spread == 0:
            return 0.0
        return float(((marked - marked.mean()) * edges).mean() / spread)


def _edges(image: Image.Image) -> np.ndarray:
    """Edges tell text and lines from their background whether that is white paper or a dark table."""
    thumbnail = image.convert("L").resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)
    return np.hypot(*np.gradient(np.asarray(thumbnail, dtype=np.float32)))
