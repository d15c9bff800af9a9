"""Streams the records of JSONL, JSON, CSV/TSV, Parquet and Arrow files, each with its place."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.rows import LeftOut
from trainyard.errors import DataError
from trainyard.text_files import MAX_LINE_CHARACTERS, NOT_UTF8, is_unicode, numbered_lines, read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SEPARATORS = ",\t;|"
MAX_JSON_DOCUMENT_BYTES = 2**30
HEADER_SEARCH_LINES = 30
_MAX_LINES_PER_RECORD = 100
_BLANK = re.compile(r"\s*")
_NEVER = re.compile(r"\A(?!)")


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


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def checked_lines(path: Path) -> Iterator[tuple[int, str] | LeftOut]:
    """The lines of a file that has a row a line. One with bytes that are not text costs only its own row."""
    for number, line in numbered_lines(path):
        if is_unicode(line):
            yield number, line
        else:
            yield LeftOut(f"{path}:{number}", NOT_UTF8)


def _record(place: str, content: Any) -> Record | LeftOut:
    if not isinstance(content, dict):
        return LeftOut(place, "expected a JSON object")
    fields = {plain_name(name): value for name, value in content.items()}
    if len(fields) < len(content):
        return LeftOut(place, f"two of these keys are the same but for their spelling: {', '.join(content)}")
    if any(isinstance(value, str) and not is_unicode(value) for value in fields.values()):
        return LeftOut(place, NOT_UTF8)
    return Record(place, fields)


def read_json(path: Path) -> Records:
    """An object a line, or a document: an array of objects, or objects that span lines."""
    if _is_json_document(path):
        return _read_json_document(path)
    return (line if isinstance(line, LeftOut) else _record(f"{path}:{line[0]}", line[1]) for line in _json_lines(path))


def broken_json_lines(path: Path) -> Iterator[LeftOut]:
    """Quicker than reading the records."""
    return (line for line in (() if _is_json_document(path) else _json_lines(path)) if isinstance(line, LeftOut))


def _is_json_document(path: Path) -> bool:
    first = next((line.strip() for _, line in numbered_lines(path) if line.strip()), "")
    return first == "{" or bool(re.match(r"\[\s*(\{|\]?$)", first))


def _json_lines(path: Path) -> Iterator[tuple[int, Any] | LeftOut]:
    for number, line in numbered_lines(path):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                yield LeftOut(f"{path}:{number}", f"not JSON: {getattr(error, 'msg', error)}")


def _read_json_document(path: Path) -> Records:
    if path.stat().st_size > MAX_JSON_DOCUMENT_BYTES:
        raise DataError(f"{path} is one JSON document of over 1 GiB. Save it as JSONL, which is streamed")
    text, decoder = read_text(path), json.JSONDecoder()

    def skip_blanks(position: int) -> int:
        blanks = _BLANK.match(text, position)
        return blanks.end() if blanks else position

    position, end = skip_blanks(0), len(text.rstrip())
    if text.startswith("[", position):
        if not text.endswith("]", 0, end):
            raise DataError(f"{path}:{text.count(chr(10), 0, end) + 1}: not JSON: the array is not closed")
        position, end = skip_blanks(position + 1), end - 1
    line, counted = 1, 0
    while position < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            content, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{path}:{getattr(error, 'lineno', line)}: not JSON: {getattr(error, 'msg', error)}"
            ) from None
        yield _record(f"{path}:{line}", content)
        position = skip_blanks(position)
        position = skip_blanks(position + text.startswith(",", position))


def find_header(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
    """The header's line number, separator and names. Titles and notes may stand above it."""
    for number, line in itertools.islice(numbered_lines(path), HEADER_SEARCH_LINES):
        for separator in SEPARATORS:
            if is_header(names := column_names(line, separator)):
                return number, separator, names
    return None


def column_names(line: str, separator: str) -> list[str]:
    return [plain_name(cell.strip().strip("\"'")[:200]) for cell in split_cells(line.lstrip("#"), separator)]


def split_cells(line: str, separator: str) -> list[str]:
    """The cells of one line. Quotes that are not valid CSV are taken as text."""
    if '"' in line:
        try:
            return next(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True))
        except csv.Error:
            pass
    return line.split(separator)


def read_delimited(
    path: Path,
    header_line: int,
    separator: str,
    names: list[str],
    sign_of_a_row: re.Pattern[str] = _NEVER,
    free_text_lines: int = 0,
) -> Records:
    """A line that has the `sign_of_a_row` is never taken for a title, or for the continuation of a quoted cell.

    With `free_text_lines`, a row may span that many lines, and its cells keep the white space around them.
    """
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise DataError(f"{path}:{header_line}: the column {repeated[0]} appears twice")
    needed = max(index for index, name in enumerate(names) if name) + 1
    lines, skips_spaces = numbered_lines(path), not free_text_lines
    for number, line in itertools.islice(lines, header_line):
        skips_spaces |= number == header_line and f"{separator} " in line
        if number < header_line and sign_of_a_row.search(line):
            yield LeftOut(f"{path}:{number}", f"a row above the header, which is on line {header_line}")
    for number, cells in _delimited_rows(lines, separator, needed, sign_of_a_row, free_text_lines, skips_spaces):
        place = f"{path}:{number}"
        if cells is None:
            yield LeftOut(place, 'a quote is not closed. In a quoted cell, write a quote as ""')
        elif not any(cell.strip() for cell in cells) or [plain_name(cell[:200]) for cell in cells] == names:
            continue  # an empty row, or the header again in joined files
        elif len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            advice = f". Put quotes around text that holds a {separator!r}" if len(cells) > needed else ""
            yield LeftOut(place, f"{len(cells)} cells under a header of {len(names)}{advice}")
        else:
            cells = cells if free_text_lines else [cell.strip() for cell in cells]
            yield _record(place, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _delimited_rows(
    lines: Iterator[tuple[int, str]],
    separator: str,
    width: int,
    sign_of_a_row: re.Pattern[str],
    free_text_lines: int,
    skips_spaces: bool,
) -> Iterator[tuple[int, list[str] | None]]:
    """A quoted cell may span lines. A quote that is never closed costs its own row only."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    ahead: list[tuple[int, str]] = []

    def following() -> Iterator[str]:
        for index in range(free_text_lines or _MAX_LINES_PER_RECORD):
            if index == len(ahead):
                ahead.extend(itertools.islice(lines, 1))
            if index < len(ahead):
                yield ahead[index][1] + "\n"

    while next(following(), None) is not None:
        number, line = ahead[0]
        reader = csv.reader(following(), delimiter=separator, strict=True, skipinitialspace=skips_spaces)
        try:
            cells: list[str] | None = next(reader)
            used = reader.line_num
        except csv.Error:
            cells, used = None, 1
        # Files with tabs or bars are seldom quoted, so a line that is a whole row as it stands is taken literally.
        if separator in "\t|" and free_text_lines and used > 1:
            if width > 1 and all(line.count(separator) + 1 == width for _, line in ahead[:used]):
                cells, used = None, 1  # rows with stray quotes, or one cell? Only the user knows
        elif separator in "\t|" and (cells is None or used > 1) and _is_whole_row(ahead, used, separator, width):
            cells, used = line.split(separator), 1
        elif used > 1 and sum(bool(sign_of_a_row.search(line)) for _, line in ahead[:used]) > 1:
            cells, used = None, 1
        del ahead[:used]
        yield number, cells


def _is_whole_row(ahead: list[tuple[int, str]], used: int, separator: str, width: int) -> bool:
    return all(line.count(separator) + 1 >= width for _, line in (ahead[0], ahead[used - 1]))


def read_parquet(path: Path, columns: Collection[str] | None = None) -> Records:
    """Only the `columns` that the file has are read. A place's number is the row, counted from 1."""
    number = 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            present = [name for name in file.schema_arrow.names if columns is None or plain_name(name) in columns]
            for batch in file.iter_batches(batch_size=64, columns=present, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield _record(f"{path}:{number}", row)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        yield LeftOut(f"{path}:{number + 1}", f"the Parquet file is unreadable from here on: {error}")


def read_arrow(path: Path, shown: str) -> Records:
    """A file of the `datasets` library. `shown` stands for it in places."""
    from datasets import Dataset

    try:
        for number, row in enumerate(Dataset.from_file(str(path)), 1):
            yield _record(f"{shown}:{number}", row)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} is not an Arrow file of the datasets library: {error}") from None
