"""Reads one file of text data, by its suffix."""

import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from data_prep import tables
from data_prep.llm.turns import parse_cell
from data_prep.rows import BadRow, LeftOut
from trainyard.errors import DataError
from trainyard.text_files import NOT_UTF8, is_unicode, numbered_lines

SUFFIXES = (*tables.JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".arrow")
TextRows = Literal["line", "paragraph", "file"]
MAX_LINES_PER_CELL = 20_000
_ONE_TURN = r"""\{\s*["'](role|from|content|value)["']\s*:"""
_CELLS_TO_PARSE = {  # by column: a cell can only hold a list as text
    **dict.fromkeys(("prompt", "completion"), rf"\[\s*{_ONE_TURN}"),
    **dict.fromkeys(("chosen", "rejected"), rf"(\[\s*)?{_ONE_TURN}"),
    **dict.fromkeys(("answers", "targets"), r"""\[\s*["'].*["']\s*\]$"""),
}


def read_records(path: Path, shown: str, known_columns: Collection[str], text_rows: TextRows) -> tables.Records:
    suffix = path.suffix.lower()
    if suffix in tables.JSON_SUFFIXES:
        return tables.read_json(path)
    if suffix in (".csv", ".tsv"):
        return map(_with_turns_parsed, _read_table(path, known_columns))
    if suffix in (".parquet", ".arrow"):
        return map(
            _without_nulls, tables.read_parquet(path) if suffix == ".parquet" else tables.read_arrow(path, shown)
        )
    if suffix == ".txt":
        return _read_text(path, text_rows)
    raise DataError(f"{path} is none of {', '.join(SUFFIXES)}. Unpack, export or rename it")


def _read_table(path: Path, known: Collection[str]) -> tables.Records:
    if (header := _find_header(path, known)) is None:
        return iter(())
    line, separator, names = header
    if not is_unicode("".join(names)):
        raise DataError(f"{path}:{line}: {NOT_UTF8}")
    return tables.read_delimited(path, line, separator, names, free_text_lines=MAX_LINES_PER_CELL)


def _find_header(path: Path, known: Collection[str]) -> tuple[int, str, list[str]] | None:
    """The first line that names a known column, unless the lines above it look like a table of their own."""
    separators = sorted(tables.SEPARATORS, key=lambda separator: (separator == "\t") != (path.suffix.lower() == ".tsv"))
    lines: list[tuple[int, int, int, str, list[str]]] = []  # known names, all names, number, separator, names
    for number, line in itertools.islice(numbered_lines(path), tables.HEADER_SEARCH_LINES):
        if line.count('"') % 2 and any(hits for hits, *_ in lines):
            break  # a quoted cell runs on
        readings = []
        for separator in separators:
            names = tables.column_names(line, separator)
            readings.append((sum(name in known for name in names), sum(map(bool, names)), number, separator, names))
        if (best := max(readings, key=lambda reading: reading[:2]))[1]:
            lines.append(best)
    for index, (hits, width, *_) in enumerate(lines):
        is_title = width == 1 and any(later[0] > 1 for later in lines[index + 1 : index + 3])
        is_row = sum(earlier[1] >= width > 1 for earlier in lines[:index]) > (hits > 1)
        if hits and not (is_title or is_row):
            return lines[index][2:]
    return next((line[2:] for line in lines if line[1] > 1), lines[0][2:] if lines else None)


def _with_turns_parsed(record: tables.Record | LeftOut) -> tables.Record | LeftOut:
    if isinstance(record, tables.Record):
        for name, opening in _CELLS_TO_PARSE.items():
            if re.match(opening, record.fields.get(name, ""), re.DOTALL):
                try:
                    record.fields[name] = parse_cell(record.fields[name], name)
                except BadRow as error:
                    return LeftOut(record.place, str(error))
    return record


def _without_nulls(record: tables.Record | LeftOut) -> tables.Record | LeftOut:
    """Arrow gives each object the keys of all the others in its column."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(item) for key, item in value.items() if item is not None}
        return [pruned(item) for item in value] if isinstance(value, list) else value

    return tables.Record(record.place, pruned(record.fields)) if isinstance(record, tables.Record) else record


def _read_text(path: Path, rows: TextRows) -> tables.Records:
    keys = {"line": lambda line: line[0], "paragraph": lambda line: not line[1].strip(), "file": lambda _: 0}
    for _, group in itertools.groupby(numbered_lines(path), keys[rows]):
        lines = list(group)
        if garbled := [number for number, line in lines if not is_unicode(line)]:
            yield LeftOut(f"{path}:{garbled[0]}", NOT_UTF8)
        elif (text := "\n".join(line for _, line in lines).strip("\n")).strip():
            yield tables.Record(f"{path}:{lines[0][0]}", {"text": text})
