"""One image's segments from a record of Wireframe, HAWP, LabelMe or LineNet, or from one of L-CNN's npz files."""

import base64
import itertools
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.label_files import coordinates, stated_size
from data_prep.rows import BadRow

_GRID = (128, 128)
_LARGEST_ARRAY_BYTES = 2**26


@dataclass
class Labels:
    image_name: str | None
    """None where the image is named like the label's file."""
    segments: np.ndarray
    """In pixels, or in shares if `is_scaled`."""
    size: tuple[float, float] | None = None
    is_scaled: bool = False
    embedded_image: bytes | None = None
    notes: list[str] = field(default_factory=list)


def from_record(fields: dict[str, Any]) -> Labels:
    if "wires" in fields:
        return _linenet(fields["wires"])
    if "shapes" in fields:
        return _labelme(fields)
    if "edges_positive" in fields and "junctions" in fields:
        segments = _indexed(fields["junctions"], fields["edges_positive"])
    elif (key := next((key for key in ("lines", "segments") if key in fields), None)) is not None:
        segments = _segments(fields[key], f"`{key}`")
    else:
        raise BadRow(f"expected `lines`, `edges_positive`, `shapes` or `wires`; found {', '.join(fields)[:100]}")
    name = next((fields[key] for key in ("filename", "file_name", "image") if fields.get(key)), None)
    return Labels(name and str(name), segments, stated_size(fields.get("width"), fields.get("height")))


def _segments(value: Any, what: str) -> np.ndarray:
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
    points, indices = _points(junctions, "`junctions`"), _points(edges, "`edges_positive`")
    if (odd := indices[(indices < 0) | (indices >= len(points)) | (indices % 1 != 0)]).size:
        raise BadRow(f"`edges_positive` names junction {odd[0]:g}, but they are 0 to {len(points) - 1}")
    return points[indices.astype(int)]


def _labelme(fields: dict[str, Any]) -> Labels:
    if not isinstance(fields["shapes"], list) or not all(isinstance(shape, dict) for shape in fields["shapes"]):
        raise BadRow("`shapes` must be a list of objects")
    segments: list[Any] = []
    others = set()
    for number, shape in enumerate(fields["shapes"], 1):
        shape = {key.lower(): value for key, value in shape.items()}
        kind = str(shape.get("shape_type") or "polygon").strip().lower()
        if kind in ("circle", "point", "points", "mask"):
            others.add(kind)
            continue
        if kind not in ("line", "linestrip", "polygon", "rectangle", "oriented_rectangle"):
            raise BadRow(f"shape {number} has the unknown `shape_type` {kind[:30]}")
        if len(points := _points(shape.get("points"), f"the points of shape {number}").tolist()) < 2:
            raise BadRow(f"shape {number} has fewer than two points")
        if kind == "rectangle" and len(points) == 2:
            (left, top), (right, bottom) = points
            points = [[left, top], [right, top], [right, bottom], [left, bottom]]
        closes = not kind.startswith("line") and len(points) > 2 and points[0] != points[-1]
        segments += itertools.pairwise(points + points[:1] * closes)
    try:
        embedded = base64.b64decode(fields.get("imagedata") or b"") or None
    except (ValueError, TypeError):
        raise BadRow("`imageData` is not base64") from None
    size = stated_size(fields.get("imagewidth"), fields.get("imageheight"))
    notes = [f"its shapes of the kind `{kind}` are not lines, and are not read" for kind in sorted(others)]
    name = str(fields.get("imagepath") or "") or None
    return Labels(name, np.array(segments).reshape(-1, 2, 2), size, embedded_image=embedded, notes=notes)


def _linenet(wires: Any) -> Labels:
    try:
        wire = wires[0] if wires else {"line_pos_coords": {"content": []}}
        cells = wire["junc_map"]["content"][0] if "junc_map" in wire else None
        return _from_grid(wire["line_pos_coords"]["content"], (len(cells), len(cells[0])) if cells else _GRID)
    except (KeyError, TypeError, IndexError):
        raise BadRow("`wires` must be a list whose first item has `line_pos_coords`, with a `content`") from None


def from_npz(path: Path) -> Labels:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.file_size > _LARGEST_ARRAY_BYTES for member in archive.infolist()):
                raise BadRow("an array in it is larger than 64 MiB")
        with np.load(path, allow_pickle=False) as arrays:
            if "lpos" not in arrays:
                raise BadRow("it has no array `lpos`")
            return _from_grid(arrays["lpos"], arrays["jmap"].shape[-2:] if "jmap" in arrays else _GRID)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise BadRow(f"not an npz file that can be read: {error}") from None


def _from_grid(value: Any, grid: tuple[int, ...]) -> Labels:
    """Only the segments are taken. The stored maps fit one size, and no augmentation."""
    ends = coordinates(value, "the true segments")
    if (len(ends) and ends.shape[1:] not in ((2, 3), (2, 2))) or len(grid) != 2 or 0 in grid:
        raise BadRow("each true segment must be two points of (y, x, type), on a grid")
    return Labels(None, (ends[..., :2].reshape(-1, 2, 2) / grid)[..., ::-1], is_scaled=True)
