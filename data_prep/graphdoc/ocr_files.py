"""Reads the files that are named after one image, whatever their format, and chooses among them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep import tables
from data_prep.data_warnings import warn
from data_prep.graphdoc import sroie, tesseract
from data_prep.graphdoc.json_formats import pages_from_json, read_json_file
from data_prep.graphdoc.regions import Ocr
from data_prep.rows import BadRow
from trainyard.errors import DataError
from trainyard.text_files import numbered_lines, read_lines, unpacked_suffix

OCR_SUFFIXES = (".json", ".tsv", ".txt", ".csv")
_UNKNOWN_FORMAT = "neither JSON, Tesseract's TSV, nor rows of eight corner numbers and a text"


@dataclass
class Reading:
    """One account of an image's regions."""

    place: str
    pages: list[Ocr]

    @property
    def is_labelled(self) -> bool:
        return any(page.is_labelled for page in self.pages)


def read_ocr_files(paths: Sequence[Path]) -> Reading | None:
    """An image may have several files, such as raw OCR and labels, or SROIE's lines and key fields."""
    readings = []
    key_files: dict[Path, dict[str, Any]] = {}
    unknown_files = []
    for path in paths:
        content = _read_file(path)
        if content is None:
            unknown_files.append(path)
        elif isinstance(content, dict):
            key_files[path] = content
        else:
            readings.append(Reading(str(path), content))

    if not readings:
        if unknown_files:
            raise DataError(f"{unknown_files[0]}:1: {_UNKNOWN_FORMAT}")
        if key_files:
            raise BadRow("it has key fields, but no file with its lines of text")
        return None
    for path in unknown_files:
        warn(path, f"this file is not used: it is {_UNKNOWN_FORMAT}")
    reading = choose_reading(readings)
    _apply_key_files(reading, key_files)
    return reading


def choose_reading(readings: Sequence[Reading]) -> Reading:
    """Labelled regions win over bare OCR. Two accounts of equal rank must agree."""
    chosen, *equals = [reading for reading in readings if reading.is_labelled] or readings
    for other in equals:
        if other.pages != chosen.pages:
            raise BadRow(f"both {chosen.place} and {other.place} hold its regions. Remove one")
    for reading in readings:
        if reading is not chosen:
            warn_of_second_reading(reading.place)
    return chosen


def warn_of_second_reading(place: str) -> None:
    warn(place, "this is not used, since its image's regions are read from another place")


def _read_file(path: Path) -> list[Ocr] | dict[str, Any] | None:
    """Gives the file's pages, or SROIE's key fields, or None for an unknown format."""
    if unpacked_suffix(path) == ".json":
        return _read_json(path)
    first_lines = itertools.islice(numbered_lines(path), tables.HEADER_SEARCH_LINES)
    opening = [line.strip() for _, line in first_lines if line.strip()]
    if opening and (opening[0].startswith(("{", "[[", "[{")) or opening[0] == "["):
        return _read_json(path)

    header = tables.find_header(path, tesseract.is_header)
    if header:
        lines = read_lines(path)
        for number, line in itertools.islice(lines, header.number):
            if number < header.number and line.strip(f"{header.separator} "):
                warn(f"{path}:{number}", "this line stands above the header, and is not used")
        return tesseract.parse_pages(lines, header.separator, header.names, path)
    if any(map(sroie.is_row, opening)):
        return [sroie.read_lines(path)]
    return None


def _read_json(path: Path) -> list[Ocr] | dict[str, Any]:
    content = read_json_file(path)
    if sroie.is_key_fields(content):
        return content
    return pages_from_json(content)


def _apply_key_files(reading: Reading, key_files: dict[Path, dict[str, Any]]) -> None:
    if not key_files:
        return
    if reading.is_labelled:
        for path in key_files:
            warn(path, "these key fields are not used, since the image's regions have labels of their own")
        return
    first, *others = key_files
    for other in others:
        if key_files[other] != key_files[first]:
            raise BadRow(f"both {first} and {other} hold its key fields. Remove one")
    for page in reading.pages:
        sroie.apply_key_fields(page, key_files[first])
