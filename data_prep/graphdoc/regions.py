"""A page's text regions, whatever file they came from."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from data_prep.pictures.label_files import coordinates
from data_prep.pictures.label_units import Units
from data_prep.rows import BadRow
from modeling.graphdoc.config import OTHER

MAX_REGIONS = 5000
MAX_WORDS = 100_000
Box = tuple[float, float, float, float]
_CORNER_KEYS = [f"{axis}{corner}" for corner in "1234" for axis in "xy"]
_WIDEST_GAP = 1.2  # in line heights; a wider one parts two fields of a form
_TAGGED = re.compile(r"([bies])[-_](.+)")


@dataclass
class Region:
    text: str
    box: Box
    """x1, y1, x2, y2, as written."""
    label: str | None = None
    words: list["Region"] = field(default_factory=list)
    id: Any = field(default=None, compare=False)
    linking: Any = field(default=None, compare=False)
    """This and the id are FUNSD's, as written. `links_of` checks them."""


@dataclass
class Ocr:
    """What a file says about one page."""

    regions: list[Region]
    size: tuple[float, float] | None = None
    """The width and height of the picture that the boxes are on, if the file states them."""
    notes: list[str] = field(default_factory=list)
    units: Units | None = None
    """The unit of the boxes, if the format fixes it."""
    image_name: str | None = field(default=None, compare=False)
    page_number: int | None = field(default=None, compare=False)
    """Which page of that image it is, counted from 1, if the file states it."""
    warnings: list[str] = field(default_factory=list, compare=False)
    """What the file holds that is not used."""
    doubts: list[str] = field(default_factory=list, compare=False)
    """Why the regions may not be what the file means."""

    @property
    def is_labelled(self) -> bool:
        return any(region.label for region in self.regions)


def check_region_count(count: int) -> None:
    if count > MAX_REGIONS:
        raise BadRow(f"{count:,} regions is over the limit of {MAX_REGIONS:,}")


def links_of(regions: list[Region]) -> list[tuple[int, int]]:
    """Gives each link once, as the positions of its key and its value. FUNSD lists a link at both of its ends."""
    positions: dict[str, int] = {}
    for position, region in enumerate(regions):
        if region.id is not None and positions.setdefault(str(region.id), position) != position:
            raise BadRow(f"region {position + 1} has the `id` {str(region.id)[:40]} of an earlier region")
    links = set()
    for number, region in enumerate(regions, 1):
        pairs = region.linking or []
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRow(f"region {number}: `linking` must be a list of pairs of ids, such as [[3, 4]]")
        for pair in pairs:
            key, value = map(str, pair)
            for end in (key, value):
                if end not in positions:
                    raise BadRow(f"region {number} is linked to the `id` {end[:40]}, which no region has")
            if key != value:
                links.add((positions[key], positions[value]))
    return sorted(links)


def plain_text(written: Any) -> str:
    """Gives a text on one line. A number stays as it was typed."""
    if written is None:
        return ""
    if not isinstance(written, str | int | float):
        raise BadRow(f"its text and label must be plain values, not {str(written)[:60]}")
    if isinstance(written, bool):
        return str(written).lower()
    return " ".join(str(written).split())


def class_name(written: Any) -> str:
    name = " ".join(str(written).lower().split())
    return OTHER if name == "o" else name


def has_bio_prefix(label: str) -> bool:
    return _TAGGED.fullmatch(label) is not None


def word_tags(label: str, words: int) -> list[str]:
    """Gives the BIO tags of a region's words. A class that is itself a tag, such as `i-answer`, keeps its meaning."""
    if label == OTHER:
        return ["O"] * words
    tagged = _TAGGED.fullmatch(label)
    prefix = tagged[1].upper() if tagged else "B"
    entity = tagged[2].upper() if tagged else label.upper()
    if words <= 1:
        return [f"{prefix}-{entity}"] * words
    first = "B" if prefix in ("B", "S") else "I"
    last = "E" if prefix in ("E", "S") else "I"
    return [f"{each}-{entity}" for each in [first, *["I"] * (words - 2), last]]


def as_box(value: Any) -> Box:
    """Takes two corners as they are, and the bounding box of more."""
    if isinstance(value, dict):
        by_key = {key.lower(): number for key, number in value.items()}
        value = [by_key[key] for key in _CORNER_KEYS if key in by_key] or value
    numbers = coordinates(value, "a box").flatten()
    if len(numbers) < 4 or len(numbers) % 2:
        raise BadRow(f"a box must be [x1, y1, x2, y2] or a list of corners, not {str(value)[:60]}")
    if len(numbers) > 4:
        return _bounding_box(numbers.reshape(-1, 2))
    x1, y1, x2, y2 = numbers.tolist()
    return x1, y1, x2, y2


def _bounding_box(points: np.ndarray) -> Box:
    x1, y1 = points.min(0).tolist()
    x2, y2 = points.max(0).tolist()
    return x1, y1, x2, y2


def joined(words: list[Region], label: str | None = None) -> Region:
    text = " ".join(word.text for word in words if word.text)
    corners = np.array([word.box for word in words]).reshape(-1, 2)
    return Region(text, _bounding_box(corners), label, words)


def cut_at_gaps(line: list[Region], is_vertical: bool = False) -> list[Region]:
    """Joins the words of a line of text into regions."""
    along, across = (1, 0) if is_vertical else (0, 1)  # indices of the box's near corner
    widest_gap = _WIDEST_GAP * max(word.box[across + 2] - word.box[across] for word in line)
    groups = [[line[0]]]
    for before, word in itertools.pairwise(line):
        # Text may run either way.
        gap = max(word.box[along] - before.box[along + 2], before.box[along] - word.box[along + 2])
        if gap > widest_gap:
            groups.append([])
        groups[-1].append(word)
    return [joined(words) for words in groups]


def corners_of(regions: list[Region]) -> np.ndarray:
    """Gives the boxes as [regions, 2, 2]."""
    return np.array([region.box for region in regions]).reshape(-1, 2, 2)


def mended_boxes(regions: list[Region], size: tuple[float, float]) -> tuple[np.ndarray, int]:
    """Gives the boxes [regions, 4] with their corners in order and on the page, and how many needed mending."""
    written = corners_of(regions)
    ordered = np.sort(written, axis=1)
    if len(written) > 1 and 0 < written.max() <= 1.01 < min(size):
        raise BadRow("all its boxes lie within one pixel. They must be in pixels, not shares of the page")
    if len(written) >= 4:
        is_inverted = (written[:, 1] < written[:, 0]).any(1)
        if is_inverted.mean() > 0.5:
            raise BadRow("most of its boxes are inverted. They must be [x1, y1, x2, y2], not a corner and a size")
        is_off_the_page = (ordered[:, 0] >= size).any(1)
        if is_off_the_page.mean() > 0.5:
            raise BadRow(
                "most of its boxes are off the page. If they were drawn on a larger copy, state its `width` and "
                "`height`. If they are not in pixels, give --box_units"
            )
    boxes = ordered.clip(0, size)
    is_mended = (boxes != written).any((1, 2))
    return boxes.reshape(-1, 4), int(is_mended.sum())
