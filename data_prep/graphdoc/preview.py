"""Shows a prepared page as a person can check it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_prep.graphdoc import pdf
from data_prep.graphdoc.collator import boxes_of
from data_prep.graphdoc.drawing import draw_links, draw_regions
from data_prep.pictures import images
from data_prep.rows import BadRow
from modeling.graphdoc.config import FRAME

_LONGEST_SIDE = 1000
_PDF_DPI = 90


def show_page(classes: Sequence[str], row: dict[str, Any]) -> dict[str, Any]:
    """Draws the boxes that the model gets, so that a wrong unit or a wrong image is plain to see.

    `text` has a line for each region. `labels` has a class for each, or one for the whole page.
    """
    image = _picture_of(row)
    boxes = boxes_of(row) * np.tile(image.size, 2) / FRAME
    labels = row["classes"]
    label_of_box = labels
    if len(labels) != len(boxes):
        page_class = labels[0] if labels else None
        label_of_box = [page_class] * len(boxes)
    shown: dict[str, Any] = {}
    if row.get("texts") is not None:
        shown["text"] = "\n".join(row["texts"])
    if labels:
        shown["labels"] = labels
    shown["image"] = draw_regions(image, boxes.tolist(), label_of_box, classes)
    if row.get("links"):
        shown["links"] = [f"{row['texts'][key]} -> {row['texts'][value]}" for key, value in row["links"]]
        draw_links(shown["image"], [(boxes[key], boxes[value]) for key, value in row["links"]])
    return shown


def _picture_of(row: dict[str, Any]) -> Image.Image:
    """A row holds at most a small, stretched picture, so the user's own is opened again if it is still there."""
    image = _original(row["source"]) if row.get("source") else None
    if image is None:
        image = images.decode(row["image"]) if row["image"] else Image.new("RGB", (FRAME, FRAME), "white")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.BILINEAR)
    return image


def _original(source: dict[str, Any]) -> Image.Image | None:
    path = Path(source["file"])
    try:
        if pdf.is_pdf(path):
            return pdf.render(path, source["frame"], _PDF_DPI)
        return images.open_image(path, (source["width"], source["height"]), frame=source["frame"])
    except BadRow:
        return None
