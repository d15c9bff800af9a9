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
from trainyard.text_files import NOT_UTF8, is_garbled, numbered_lines

SUFFIXES = (*tables.JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".arrow")
TextRows = Literal["line", "paragraph", "file"]
MAX_LINES_PER_CELL = 20_000
_HOLDS_TURNS = re.compile(
    r"""(\[\s*)?\{\s*["'](role|from|content|value)["']\s*:.*["'](role|from|content|value)["']""", re.S
)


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
    def knows(least: int, width: int) -> Any:
        return lambda names: sum(name in known for name in names) >= least and sum(map(bool, names)) >= width

    # The best guess first, since a title above the header may be a column's name too.
    guesses = (knows(2, 2), knows(1, 2), knows(1, 1), knows(0, 2), knows(0, 1))
    if (header := next(filter(None, (tables.find_header(path, guess) for guess in guesses)), None)) is None:
        return iter(())
    line, separator, names = header
    if len(names) == 1 and path.suffix.lower() == ".tsv":
        separator = "\t"
    if is_garbled("".join(names)):
        raise DataError(f"{path}:{line}: {NOT_UTF8}")
    return tables.read_delimited(path, line, separator, names, free_text_lines=MAX_LINES_PER_CELL)


def _with_turns_parsed(record: tables.Record | LeftOut) -> tables.Record | LeftOut:
    """A cell can only hold a list of turns as text."""
    if isinstance(record, tables.Record):
        for name, value in record.fields.items():
            if _HOLDS_TURNS.match(value):
                try:
                    record.fields[name] = parse_cell(value, name)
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
        if garbled := [number for number, line in lines if is_garbled(line)]:
            yield LeftOut(f"{path}:{garbled[0]}", NOT_UTF8)
        elif (text := "\n".join(line for _, line in lines).strip("\n")).strip():
            yield tables.Record(f"{path}:{lines[0][0]}", {"text": text})
