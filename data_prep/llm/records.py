"""Reads one file of text data, by its suffix."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from data_prep import tables
from data_prep.llm.values import parse_cell
from data_prep.llm.wrapped_prose import document_unit
from data_prep.rows import BadRow, LeftOut
from data_prep.tables.quotes import Quotes
from trainyard.errors import DataError
from trainyard.text_files import PACKED_SUFFIXES, unpacked_suffix

TABLE_SUFFIXES = (".csv", ".tsv")
_TEXT_SUFFIXES = (*tables.JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
_BINARY_SUFFIXES = (".parquet", ".arrow")
SUFFIXES = (*_TEXT_SUFFIXES, *_BINARY_SUFFIXES)
TextRows = Literal["auto", "line", "paragraph", "file"]
MAX_LINES_PER_CELL = 20_000
_ONE_TURN = r"""\{\s*["'](role|from|content|value)["']\s*:"""
_CELLS_TO_PARSE = {
    **dict.fromkeys(("prompt", "completion"), re.compile(rf"\[\s*{_ONE_TURN}")),
    **dict.fromkeys(
        ("chosen", "rejected", "chosen_response", "rejected_response", "rejected_messages"),
        re.compile(rf"(\[\s*)?{_ONE_TURN}"),
    ),
    **dict.fromkeys(("answers", "targets"), re.compile(r"""\[\s*["'].*["']\s*\]$""", re.DOTALL)),
}
"""A cell can hold a list only as text. In these columns, a cell that starts like this is such a list."""


@dataclass(frozen=True)
class TableFormat:
    """What the user says about CSV and TSV files, where the files themselves leave a doubt."""

    header_line: int | None = None
    quotes: Quotes = "auto"


def is_readable(path: Path) -> bool:
    return unpacked_suffix(path) in _TEXT_SUFFIXES or path.suffix.lower() in _BINARY_SUFFIXES


def read_records(
    path: Path,
    shown: str,
    known_columns: Collection[str],
    text_rows: TextRows,
    *,
    table_format: TableFormat = TableFormat(),
    renames: Mapping[str, str] | None = None,
) -> tables.Records:
    if not is_readable(path):
        raise DataError(
            f"{path} is none of {', '.join(SUFFIXES)}, nor a text file packed as {', '.join(PACKED_SUFFIXES)}. "
            "Unpack, export or rename it"
        )
    suffix = unpacked_suffix(path)
    if suffix in tables.JSON_SUFFIXES:
        return tables.read_json(path, exact_numbers=True)
    if suffix in TABLE_SUFFIXES:
        records = _read_table(path, known_columns, table_format)
        return (_with_lists_parsed(record, renames or {}) for record in records)
    if suffix == ".parquet":
        return map(_without_nulls, tables.read_parquet(path))
    if suffix == ".arrow":
        return map(_without_nulls, tables.read_arrow(path, shown))
    return _read_documents(path, document_unit(path) if text_rows == "auto" else text_rows)


def _read_table(path: Path, known_columns: Collection[str], table_format: TableFormat) -> tables.Records:
    header = tables.likeliest_header(path, known_columns, table_format.header_line)
    if header is None:
        return iter(())
    return tables.read_delimited(
        path,
        header,
        free_text_lines=MAX_LINES_PER_CELL,
        quotes=table_format.quotes,
        quotes_flag="--tsv_quotes",
    )


def _with_lists_parsed(record: tables.Record | LeftOut, renames: Mapping[str, str]) -> tables.Record | LeftOut:
    if isinstance(record, LeftOut):
        return record
    for name, cell in record.fields.items():
        opening = _CELLS_TO_PARSE.get(renames.get(name, name)) or _CELLS_TO_PARSE.get(name)
        if opening and opening.match(cell):
            try:
                record.fields[name] = parse_cell(cell, name)
            except BadRow as error:
                return LeftOut(record.place, str(error))
    return record


def _without_nulls(record: tables.Record | LeftOut) -> tables.Record | LeftOut:
    """Arrow gives each object the keys of all the others in its column."""
    if isinstance(record, LeftOut):
        return record
    return tables.Record(record.place, _pruned(record.fields))


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_pruned(item) for item in value]
    return value


def _read_documents(path: Path, text_rows: TextRows) -> tables.Records:
    for group in _line_groups(path, text_rows):
        broken = [line for line in group if isinstance(line, LeftOut)]
        lines = [line for line in group if not isinstance(line, LeftOut)]
        text = "\n".join(line for _, line in lines).strip("\n")
        if broken:
            yield broken[0]
        elif text.strip():
            first_number, _ = lines[0]
            yield tables.Record(f"{path}:{first_number}", {"text": text})


def _line_groups(path: Path, text_rows: TextRows) -> Iterator[list[tuple[int, str] | LeftOut]]:
    lines = tables.checked_lines(path)
    if text_rows == "line":
        return ([line] for line in lines)
    if text_rows == "paragraph":
        return (list(group) for _, group in itertools.groupby(lines, _is_blank))
    return iter([list(lines)])


def _is_blank(line: tuple[int, str] | LeftOut) -> bool:
    return not isinstance(line, LeftOut) and not line[1].strip()
