"""One row of a user's file, whatever the file's format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from data_prep.rows import LeftOut
from trainyard.text_files import NOT_UTF8, is_unicode, numbered_lines


@dataclass
class Record:
    place: str
    fields: dict[str, Any]
    """By `plain_name`."""


Records = Iterator[Record | LeftOut]


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Speech Tokens` and `speech-tokens` both mean `speech_tokens`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def make_record(place: str, content: Any) -> Record | LeftOut:
    if not isinstance(content, dict):
        return LeftOut(place, "expected a JSON object")
    fields = {plain_name(name): value for name, value in content.items()}
    texts = [*fields, *(value for value in fields.values() if isinstance(value, str))]
    if not all(map(is_unicode, texts)):
        return LeftOut(place, NOT_UTF8)
    if len(fields) < len(content):
        return LeftOut(place, f"two of these keys are the same but for their spelling: {', '.join(content)[:500]}")
    return Record(place, fields)


def checked_lines(path: Path) -> Iterator[tuple[int, str] | LeftOut]:
    """The lines of a file that has a row a line. One with bytes that are not text costs only its own row."""
    for number, line in numbered_lines(path):
        if is_unicode(line):
            yield number, line
        else:
            yield LeftOut(f"{path}:{number}", NOT_UTF8)
