"""Text files as people save them: UTF-8, or UTF-16 and UTF-32 with a byte-order mark, with any line ending."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from trainyard.errors import UserError

MAX_LINE_CHARACTERS = 64 * 2**20
NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\ud800-\udfff]")


def is_garbled(text: str) -> bool:
    """Whether text holds bytes that could not be decoded, or NULs."""
    return "\0" in text or (not text.isascii() and bool(_UNDECODED.search(text)))


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Lines without their endings, counted from 1. Undecodable bytes are kept for `is_garbled` to find."""
    number = 0
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")
        if encoding == "utf-8" and b"\x00" in start:
            raise UserError(f"{path}:1: {NOT_UTF8}")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(f"{path}:{number}: the line is longer than {MAX_LINE_CHARACTERS:,} characters")
                # Joined files have a mark at each seam, and DOS tools end with Ctrl-Z.
                yield number, line.lstrip("\ufeff").rstrip("\n\x1a")
    except UnicodeError:
        raise UserError(f"{path}:{number + 1}: {NOT_UTF8}") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    lines = []
    for number, line in numbered_lines(path):
        if is_garbled(line):
            raise UserError(f"{path}:{number}: {NOT_UTF8}")
        lines.append(line)
    return "\n".join(lines)
