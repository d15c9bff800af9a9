"""Finds the images of a row, in a column or among the parts of its turns, and puts a mark where each one stands."""

import base64
import binascii
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.llm.chat.template import IMAGE_MARK, Message
from data_prep.llm.columns import IGNORED, IMAGES
from data_prep.llm.values import is_empty, parse_cell, part_type
from data_prep.pictures import images
from data_prep.rows import BadRow

TAG = "<image>"
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 2**27
IMAGE_NAME = re.compile(r"(input_)?(image|img)s?(_(url|path|file|base64))?s?")
"""Of a column, or of a type of part."""
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
# PNG, JPEG, GIF and WebP files begin like this in base64.
_BARE_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{20,}")

Reference = str | bytes


@dataclass
class RowImages:
    fields: dict[str, Any]
    """The row without its column of images, and with a tag in place of each part that was an image."""
    references: list[Reference] = field(default_factory=list)
    has_column: bool = False


def take_images(fields: Mapping[str, Any], renames: Mapping[str, str]) -> RowImages:
    row = RowImages({})
    listed: list[Reference | None] = []
    in_parts: list[Reference | None] = []
    for name, value in fields.items():
        if IMAGE_NAME.fullmatch(renames.get(name, name)):
            row.has_column = True
            if listed and not is_empty(value):
                raise BadRow(f"two columns hold images. Add --columns {name}={IGNORED} to ignore one")
            listed = listed or [_reference(item) for item in _as_items(value)]
            continue
        found: list[Reference | None] = []
        row.fields[name] = value if renames.get(name) == IGNORED else _with_tags(value, found)
        if found and in_parts and found != in_parts:  # Both sides of a pair may repeat the prompt.
            raise BadRow(f"`{name}` has other images than an earlier column, but only the prompt may have images")
        in_parts = in_parts or found

    if in_parts and in_parts.count(None) != len(listed):
        raise BadRow(f"{in_parts.count(None)} part(s) name no image, and the row's `{IMAGES}` has {len(listed)}")
    if None in listed:
        raise BadRow(f"one of the row's `{IMAGES}` is empty")
    from_column = iter(listed)
    references = [part or next(from_column) for part in in_parts] or listed
    row.references = [reference for reference in references if reference]
    if len(row.references) > MAX_IMAGES:
        raise BadRow(f"{len(row.references)} images, over the limit of {MAX_IMAGES}")
    return row


def _as_items(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_cell(value, f"`{IMAGES}`")
    if is_empty(value):
        return []
    return value if isinstance(value, list) else [value]


def _with_tags(value: Any, found: list[Reference | None]) -> Any:
    """Looks into a list of turns, or a list of parts."""
    if not isinstance(value, list):
        return value
    items = []
    for item in value:
        if isinstance(item, dict) and IMAGE_NAME.fullmatch(part_type(item)):
            found.append(_reference(item))
            item = {"type": "text", "text": TAG}
        elif isinstance(item, dict):
            item = {key: _with_tags(content, found) for key, content in item.items()}
        items.append(item)
    return items


def _reference(value: Any) -> Reference | None:
    if isinstance(value, dict):
        inner = next((value[key] for key in _SOURCE_KEYS if not is_empty(value.get(key))), None)
        return _reference(inner)
    if is_empty(value):
        return None
    if not isinstance(value, str | bytes):
        raise BadRow(f"an image must be a path, base64 text or bytes, not {type(value).__name__}")
    return value.strip() if isinstance(value, str) else value


def places_of(reference: Reference, folders: list[Path]) -> list[Path]:
    """The files that a reference may mean. An embedded image or an address has none."""
    if isinstance(reference, bytes) or _BARE_BASE64.fullmatch(reference) or re.match("data:|https?://", reference):
        return []
    path = Path(reference.removeprefix("file://"))
    return list(dict.fromkeys((folder / path).absolute() for folder in folders))


def read_image(reference: Reference, folders: list[Path]) -> bytes:
    """The image as it is stored, after a check that it opens."""
    places = places_of(reference, folders)
    if places:
        name = _only_file(places)
        content = name.read_bytes()
    else:
        name = Path("an embedded image")
        content = reference if isinstance(reference, bytes) else _decoded(reference)
    if not content:
        raise BadRow(f"{name} is empty")
    images.check_opens(name, content)
    return content


def _only_file(places: list[Path]) -> Path:
    try:
        files = [place for place in places if place.is_file()]
        if not files:
            where = " or ".join(str(place)[:300] for place in places)
            raise BadRow(f"there is no image at {where}. If the images lie elsewhere, give --image_dir")
        if not files[0].samefile(files[-1]):
            raise BadRow(f"the image may be {files[0]} or {files[-1]}. Say which with --image_dir")
        if files[0].stat().st_size > MAX_IMAGE_BYTES:
            raise BadRow(f"{files[0]} is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB")
        files[0].open("rb").close()
    except (OSError, ValueError) as error:
        raise BadRow(f"the image {str(places[0])[:300]} cannot be read: {error}") from None
    return files[0]


def _decoded(text: str) -> bytes:
    if text.startswith("http"):
        raise BadRow(f"the image {text[:200]} is on the web. Download it, and give its path")
    try:
        return base64.b64decode(_DATA_URL.sub("", text, count=1))
    except (binascii.Error, ValueError):
        raise BadRow("an embedded image is not valid base64") from None


def with_marks(messages: list[Message], count: int) -> list[Message]:
    """Turns each tag into a mark. Images without any tag go before the text of the first question."""
    if any(TAG in turn["content"] for turn in messages if turn["role"] == "assistant"):
        raise BadRow(f"the assistant's turn has an {TAG}, but only the prompt may have images")
    tags = sum(turn["content"].count(TAG) for turn in messages)
    questions = [turn for turn in messages if turn["role"] == "user"]
    if not questions:
        raise BadRow("images need a conversation with a question")
    if tags == 0:
        first = questions[0]
        return [
            {**turn, "content": IMAGE_MARK * count + turn["content"]} if turn is first else turn for turn in messages
        ]
    if tags != count:
        raise BadRow(f"the row has {count} image(s), but {tags} place(s) for one")
    return [{**turn, "content": turn["content"].replace(TAG, IMAGE_MARK)} for turn in messages]
