"""A task of Label Studio's JSON or JSON-MIN export. Its boxes are in per cent of the image."""

import math
import re
from typing import Any
from urllib.parse import unquote

import numpy as np

from data_prep.graphdoc.regions import MAX_REGIONS, Box, Ocr, Region, as_box, check_region_count, class_name, plain_text
from data_prep.pictures.label_files import Fields, coordinates, stated_size
from data_prep.rows import BadRow

_LABEL_KEYS = ("labels", "rectanglelabels", "polygonlabels")
_NAMES_A_PICTURE = re.compile(r"\.(png|jpe?g|tiff?|bmp|webp|gif|pgm|ppm|pdf)(\?|$)", re.IGNORECASE)
_LOCAL_FILE = re.compile(r".*/data/local-files/\?d=(.*)")
_UPLOAD = re.compile(r".*/upload/[0-9]+/([^/]+)")
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")
_RESULTS_PER_REGION = 10


class NotAnnotated(BadRow):
    """The task is sound, but nobody has labelled it."""


def is_task(content: dict[str, Any]) -> bool:
    keys = {key.lower() for key in content}
    is_whole = "data" in keys and bool(keys & {"annotations", "predictions"})
    is_minimal = "annotation_id" in keys
    return is_whole or is_minimal


def image_names(written: str) -> list[str]:
    """Gives the names that a task's image may have on disk. An upload gets a prefix, and underscores for spaces."""
    local_file = _LOCAL_FILE.fullmatch(written)
    if local_file:
        return ["/" + unquote(local_file[1]).lstrip("/")]  # its folders are below a root that we do not know
    upload = _UPLOAD.fullmatch(written)
    if not upload:
        return [written]
    stored = unquote(upload[1])
    original = stored[9:] if _UPLOAD_PREFIX.match(stored) else stored
    return [stored, original, original.replace("_", " ")]


def image_of(content: dict[str, Any]) -> str | None:
    """The key of the image is the project's own choice, so it is known by its value."""
    data = Fields(content, "a task").take("data")
    values = (data if isinstance(data, dict) else content).values()
    names = [value for value in values if isinstance(value, str) and _NAMES_A_PICTURE.search(value)]
    return names[0] if len(set(names)) == 1 else None


def read_task(content: dict[str, Any]) -> Ocr:
    task = Fields(content, "a task")
    ocr = Ocr([], units="percent", image_name=image_of(content))
    shapes = _shapes_of_annotation(task, ocr.warnings) if task.has("data") else _shapes_of_minimal_task(content)
    check_region_count(len(shapes))
    for number, shape in enumerate(shapes, 1):
        try:
            fields = Fields(shape, "a region")
            ocr.size = stated_size(fields.take("original_width"), fields.take("original_height")) or ocr.size
            ocr.regions.append(Region(_text(fields), _box(fields, ocr.size), _label(fields)))
        except BadRow as error:
            raise BadRow(f"region {number}: {error}") from None
    if ocr.regions and not any(region.text for region in ocr.regions):
        raise BadRow("its regions have no text. The labelling interface needs a TextArea for each region")
    return ocr


def _shapes_of_annotation(task: Fields, warnings: list[str]) -> list[dict[str, Any]]:
    """A region's box, label and text are separate results that share an id. They are merged here."""
    results = _chosen_annotation(task, warnings).take_list("result")
    if len(results) > _RESULTS_PER_REGION * MAX_REGIONS:
        raise BadRow(f"{len(results):,} results is over the limit of {MAX_REGIONS:,} regions")
    shapes: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(results):
        result = Fields(entry, "a result")
        value = result.take("value")
        if not isinstance(value, dict) or not ("x" in value or "points" in value):
            warnings.append(f"a result of the type `{str(result.take('type'))[:50]}` is no region, and is not used")
            continue
        shape = shapes.setdefault(str(result.take("id") or f"result {index}"), {})
        for key in (*_LABEL_KEYS, "text"):
            if value.get(key) and shape.get(key) and value[key] != shape[key]:
                raise BadRow(f"a region has two different values of `{key}`")
        if "choices" in value:
            warnings.append("a region's `choices` are not used")
        shape.update({key: item for key, item in value.items() if item != []})
        for key in ("original_width", "original_height"):
            shape[key] = result.take(key) or shape.get(key)
    return list(shapes.values())


def _chosen_annotation(task: Fields, warnings: list[str]) -> Fields:
    annotations = [Fields(entry, "an annotation") for entry in task.take_list("annotations")]
    annotations = [annotation for annotation in annotations if not annotation.take("was_cancelled")]
    if not annotations:
        raise NotAnnotated("nobody has annotated this task")
    if len(annotations) > 1:
        warnings.append("of a task's several annotations, only the ground truth is used, or else the last one")
    ground_truths = [annotation for annotation in annotations if annotation.take("ground_truth")]
    return (ground_truths or annotations)[-1]


def _shapes_of_minimal_task(content: dict[str, Any]) -> list[dict[str, Any]]:
    """JSON-MIN has a list of labelled boxes and a list of texts, which only their order ties together."""
    box_lists = [value for value in content.values() if _is_list_of_shapes(value)]
    labelled_lists = [shapes for shapes in box_lists if any(key in shapes[0] for key in _LABEL_KEYS)]
    if not box_lists:
        raise NotAnnotated("nobody has annotated this task")
    if len(labelled_lists) > 1:
        raise BadRow("it has several lists of labelled boxes. Export the project as JSON, not JSON-MIN")
    shapes = (labelled_lists or box_lists)[0]
    texts = Fields(content, "a task").take("transcription", "text") or []
    if not isinstance(texts, list):
        texts = [texts]
    if any(len(each) != len(shapes) for each in (texts, *box_lists)):
        raise BadRow(
            "not every box has both a label and a `transcription`, so they cannot be paired. "
            "Export the project as JSON, not JSON-MIN"
        )
    return [{**shape, "text": text} for shape, text in zip(shapes, texts, strict=True)]


def _is_list_of_shapes(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and ("x" in item or "points" in item) for item in value)


def _text(shape: Fields) -> str:
    text = shape.take("text")
    lines = text if isinstance(text, list) else [text]
    return plain_text(" ".join(map(plain_text, lines)))


def _label(shape: Fields) -> str | None:
    labels = shape.take_list(*_LABEL_KEYS)
    if len(labels) > 1:
        raise BadRow(f"it has {len(labels)} labels, but a region has one class")
    return class_name(plain_text(labels[0])) if labels else None


def _box(shape: Fields, size: tuple[float, float] | None) -> Box:
    if shape.has("points"):
        return as_box(shape.take("points"))
    written = [shape.take("x"), shape.take("y"), shape.take("width"), shape.take("height"), shape.take("rotation") or 0]
    numbers = coordinates(written, "x, y, width, height and rotation")
    if numbers.shape != (5,):
        raise BadRow("x, y, width, height and rotation must be numbers")
    x, y, width, height, degrees = numbers.tolist()
    if degrees == 0:
        return x, y, x + width, y + height
    if size is None:
        raise BadRow("it is rotated, which needs `original_width` and `original_height`")
    # A box turns clockwise about its top left corner, and must be turned in pixels to keep its shape.
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]]) * size
    turned = corners @ np.array([[cos, sin], [-sin, cos]])
    return as_box(turned / size + [x, y])
