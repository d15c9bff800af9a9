"""One image's segments from a record of Wireframe, HAWP, LabelMe or LineNet, or from one of L-CNN's npz files."""

import base64
import itertools
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.pictures.label_files import Fields, coordinates, stated_size
from data_prep.rows import BadRow

MAX_SEGMENTS = 5000
_GRID = (128, 128)
_LARGEST_ARRAY_BYTES = 2**26
_OPEN_SHAPES = ("line", "linestrip")
_CLOSED_SHAPES = ("polygon", "rectangle", "oriented_rectangle")
_OTHER_SHAPES = ("circle", "point", "points", "mask")


@dataclass
class Labels:
    image_name: str | None
    """None where the image is named like the label's file."""
    segments: np.ndarray
    """[segments, 2, 2], as written. They are in shares of the image if `is_scaled`."""
    size: tuple[float, float] | None = None
    """The width and height of the picture that they were drawn on, if the file states them."""
    is_scaled: bool = False
    embedded_image: bytes | None = None
    notes: list[str] = field(default_factory=list)
    is_labelme: bool = False
    warnings: list[str] = field(default_factory=list)
    """What the record holds that is not used."""


def check_segment_count(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise BadRow(f"{count:,} segments is over the limit of {MAX_SEGMENTS:,}")


def from_record(fields: dict[str, Any]) -> Labels:
    record = Fields(fields, "a record")
    if record.has("wires"):
        labels = _linenet(record.take("wires"))
    elif record.has("shapes"):
        labels = _labelme(record)
    else:
        labels = _wireframe(record)
    labels.warnings += record.unread()
    return labels


def _wireframe(record: Fields) -> Labels:
    if record.has("edges_positive") and record.has("junctions"):
        segments = _indexed(record.take("junctions"), record.take("edges_positive"))
    elif record.has("lines", "segments"):
        key = "lines" if record.has("lines") else "segments"
        segments = _segments(record.take(key), f"`{key}`")
    else:
        raise BadRow(f"expected `lines`, `edges_positive`, `shapes` or `wires`; found {record.key_names()}")
    name = record.take("filename") or record.take("file_name") or record.take("image")
    return Labels(str(name) if name else None, segments, stated_size(record.take("width"), record.take("height")))


def _segments(value: Any, what: str) -> np.ndarray:
    if isinstance(value, list):
        check_segment_count(len(value))
    numbers = coordinates(value, what)
    if len(numbers) and numbers.shape[1:] not in ((4,), (2, 2)):
        raise BadRow(f"each of {what} must be [x1, y1, x2, y2], not {str(value[0])[:60]}")
    return numbers.reshape(-1, 2, 2)


def _points(value: Any, what: str) -> np.ndarray:
    numbers = coordinates(value, what)
    if len(numbers) and numbers.shape[1:] != (2,):
        raise BadRow(f"{what} must be a list of pairs")
    return numbers.reshape(-1, 2)


def _indexed(junctions: Any, edges: Any) -> np.ndarray:
    if isinstance(edges, list):
        check_segment_count(len(edges))
    points = _points(junctions, "`junctions`")
    indices = _points(edges, "`edges_positive`")
    impossible = indices[(indices < 0) | (indices >= len(points)) | (indices % 1 != 0)]
    if impossible.size:
        raise BadRow(f"`edges_positive` names junction {impossible[0]:g}, but they are 0 to {len(points) - 1}")
    return points[indices.astype(int)]


def _labelme(record: Fields) -> Labels:
    shapes = record.take("shapes")
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        raise BadRow("`shapes` must be a list of objects")
    segments: list[Any] = []
    other_kinds = set()
    classes = set()
    warnings: dict[str, None] = {}
    for number, entry in enumerate(shapes, 1):
        shape = Fields(entry, "a shape")
        kind = str(shape.take("shape_type") or "polygon").strip().lower()
        if kind in _OTHER_SHAPES:
            other_kinds.add(kind)
            continue
        segments += _sides(shape, kind, number)
        check_segment_count(len(segments))
        classes.add(str(shape.take("label")))
        warnings.update(dict.fromkeys(shape.unread()))
    if len(classes) > 1:
        warnings["its shapes have different labels, but all are trained on as one kind of line"] = None

    try:
        embedded_image = base64.b64decode(record.take("imagedata") or b"") or None
    except (ValueError, TypeError):
        raise BadRow("`imageData` is not base64") from None
    record.take("version")  # LabelMe's own, which says nothing about the labels
    notes = [f"its shapes of the kind `{kind}` are not lines, and are not read" for kind in sorted(other_kinds)]
    return Labels(
        image_name=str(record.take("imagepath") or "") or None,
        segments=np.array(segments).reshape(-1, 2, 2),
        size=stated_size(record.take("imagewidth"), record.take("imageheight")),
        embedded_image=embedded_image,
        notes=notes,
        is_labelme=True,
        warnings=[*notes, *warnings],
    )


def _sides(shape: Fields, kind: str, number: int) -> list[Any]:
    if kind not in (*_OPEN_SHAPES, *_CLOSED_SHAPES):
        raise BadRow(f"shape {number} has the unknown `shape_type` {kind[:30]}")
    points = _points(shape.take("points"), f"the points of shape {number}").tolist()
    if len(points) < 2:
        raise BadRow(f"shape {number} has fewer than two points")
    if kind == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = points
        points = [[left, top], [right, top], [right, bottom], [left, bottom]]
    if kind in _CLOSED_SHAPES and len(points) > 2 and points[0] != points[-1]:
        points.append(points[0])
    return list(itertools.pairwise(points))


def _linenet(wires: Any) -> Labels:
    if not wires:
        return _from_grid([], _GRID)
    try:
        wire = wires[0]
        junction_map = wire["junc_map"]["content"][0] if "junc_map" in wire else None
        grid = (len(junction_map), len(junction_map[0])) if junction_map else _GRID
        labels = _from_grid(wire["line_pos_coords"]["content"], grid)
    except (KeyError, TypeError, IndexError):
        raise BadRow("`wires` must be a list whose first item has `line_pos_coords`, with a `content`") from None
    if len(wires) > 1:
        labels.warnings.append("only the first item of `wires` is used")
    if set(wire) != {"line_pos_coords"}:
        labels.warnings.append("of `wires`, only `line_pos_coords` is used. The other targets are made from it")
    return labels


def from_npz(path: Path) -> Labels:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.file_size > _LARGEST_ARRAY_BYTES for member in archive.infolist()):
                raise BadRow("an array in it is larger than 64 MiB")
        with np.load(path, allow_pickle=False) as arrays:
            if "lpos" not in arrays:
                raise BadRow("it has no array `lpos`")
            labels = _from_grid(arrays["lpos"], arrays["jmap"].shape[-2:] if "jmap" in arrays else _GRID)
            if len(arrays) > 1:
                labels.warnings.append("of its arrays, only `lpos` is used. The other targets are made from it")
            return labels
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise BadRow(f"not an npz file that can be read: {error}") from None


def _from_grid(value: Any, grid: tuple[int, ...]) -> Labels:
    """Only the segments are taken. The stored maps fit one size, and no augmentation."""
    ends = coordinates(value, "the true segments")
    if (len(ends) and ends.shape[1:] not in ((2, 3), (2, 2))) or len(grid) != 2 or 0 in grid:
        raise BadRow("each true segment must be two points of (y, x, type), on a grid")
    check_segment_count(len(ends))
    shares_as_yx = ends[..., :2].reshape(-1, 2, 2) / grid
    return Labels(None, shares_as_yx[..., ::-1], is_scaled=True)
