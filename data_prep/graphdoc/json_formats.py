"""Regions in JSON: FUNSD, CORD, GraphDoc's example, EasyOCR, PaddleOCR, and what `label_documents` writes."""

import json
from pathlib import Path
from typing import Any

from data_prep.graphdoc.regions import Ocr, Region, as_box, class_name, joined
from data_prep.label_files import stated_size
from data_prep.rows import BadRow
from data_prep.tables import MAX_JSON_DOCUMENT_BYTES, plain_name
from trainyard.errors import DataError
from trainyard.text_files import read_text

_BOX_KEYS = ("box", "bbox", "points", "quad", "polygon")
_TEXT_KEYS = ("text", "transcription")


def read_json_file(path: Path) -> Any:
    """With the keys of all objects in lower case."""
    if path.is_file() and path.stat().st_size > MAX_JSON_DOCUMENT_BYTES:
        raise DataError(f"{path}:1: a JSON file may have at most 1 GiB")
    try:
        return json.loads(
            read_text(path), object_pairs_hook=lambda pairs: {plain_name(key): value for key, value in pairs}
        )
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}:{getattr(error, 'lineno', 1)}: not JSON: {getattr(error, 'msg', error)}") from None


def from_json(content: Any) -> Ocr:
    if not isinstance(content, dict):
        return Ocr(_regions(content))
    if "valid_line" in content:
        return _cord(content)
    for key in ("form", "regions"):
        if key in content:
            return Ocr(_regions(content[key]), stated_size(content.get("width"), content.get("height")))
    raise BadRow(f"expected a list of regions, or `form`, `valid_line` or `regions`; found {', '.join(content)[:100]}")


def _regions(entries: Any, what: str = "region") -> list[Region]:
    if not isinstance(entries, list):
        raise BadRow(f"expected a list of {what}s")
    regions = []
    for number, entry in enumerate(entries, 1):
        try:
            regions.append(_region(entry, has_words=what == "region"))
        except BadRow as error:
            raise BadRow(f"{what} {number}: {error}") from None
    return regions


def _region(entry: Any, has_words: bool) -> Region:
    if isinstance(entry, list) and len(entry) in (2, 3):  # corners, text and confidence
        entry = {"box": entry[0], "text": entry[1][0] if isinstance(entry[1], list) and entry[1] else entry[1]}
    if not isinstance(entry, dict) or not (boxes := [entry[key] for key in _BOX_KEYS if key in entry]):
        raise BadRow(f"expected an object with one of {', '.join(_BOX_KEYS)}")
    words = _regions(entry.get("words") or [], "word") if has_words else []
    label = entry.get("label")
    if texts := [entry[key] for key in _TEXT_KEYS if key in entry]:
        text = texts[0]
    elif words:
        text = joined(words).text
    elif "points" in entry and "label" in entry:  # GraphDoc's example keeps the text there
        text, label = label, None
    else:
        raise BadRow("it has no `text`")
    if not all(isinstance(value, str | int | float | None) for value in (text, label)):
        raise BadRow("its text and label must be plain values")
    text = "" if text is None else " ".join(str(text).split())
    return Region(text, as_box(boxes[0]), None if label is None else class_name(label) or None, words)


def _cord(content: dict[str, Any]) -> Ocr:
    try:
        size = content.get("meta", {}).get("image_size", {})
        lines = [(_regions(line["words"], "word"), line["category"]) for line in content["valid_line"]]
        regions = [joined(words, class_name(category)) for words, category in lines if words]
        return Ocr(regions, stated_size(size.get("width"), size.get("height")))
    except (KeyError, TypeError, AttributeError):
        raise BadRow("each of `valid_line` needs `words` and a `category`") from None
