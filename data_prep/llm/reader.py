"""Streams the examples of a source, each with its place."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from data_prep import tables
from data_prep.llm.columns import ALIASES, IGNORED, KNOWN_COLUMNS, Purpose, UnclearColumns, find_columns
from data_prep.llm.records import TextRows, read_records
from data_prep.llm.shapes import Example, Unwanted, preference_example, prompt_example, text_example
from data_prep.llm.sources import Source
from data_prep.rows import BadRow, LeftOut
from trainyard.errors import DataError

Row = tuple[str, Example] | LeftOut
_ROWS_THAT_DECIDE = 50


class Reader:
    def __init__(
        self, renames: Mapping[str, str], text_rows: TextRows, seed: int, purpose: Purpose, needs_one_of: Sequence[str]
    ) -> None:
        self._purpose, self._needs_one_of = purpose, needs_one_of
        self._renames, self._text_rows, self._seed = renames, text_rows, seed
        self._find_columns = lru_cache(maxsize=1024)(partial(find_columns, renames=renames, purpose=purpose))
        self.columns_seen: set[str] = set()
        self.other_columns: set[str] = set()

    def read(self, source: Source) -> Iterator[Row]:
        for file, shown in source.files.items():
            records = read_records(Path(file), shown, KNOWN_COLUMNS | set(self._renames), self._text_rows)
            opening = list(itertools.islice(records, _ROWS_THAT_DECIDE))
            usual = self._usual_columns(opening)
            for record in itertools.chain(opening, records):
                yield record if isinstance(record, LeftOut) else self._row(record, usual)

    def _usual_columns(self, opening: list[tables.Record | LeftOut]) -> dict[str, str]:
        """Columns that are unclear throughout are a mistake in the options, which skipping rows must not hide."""
        clear, unclear = [], []
        for record in opening:
            if isinstance(record, tables.Record):
                try:
                    clear.append(self._columns_of(record))
                except UnclearColumns as error:
                    unclear.append(f"{record.place}: {error}")
        if len(unclear) > len(clear):
            raise DataError(unclear[0])
        return {part: name for columns in clear for part, name in columns.items()}

    def _columns_of(self, record: tables.Record) -> dict[str, str]:
        self.columns_seen.update(record.fields)
        # An empty answer is a fault to report, but a table of mixed shapes has empty `messages` cells.
        names = tuple(
            name
            for name, value in record.fields.items()
            if value is not None and (value != "" or name not in ALIASES["messages"])
        )
        columns = self._find_columns(names)
        self.other_columns.update(
            {self._renames.get(name, name) for name in set(names) - set(columns.values())} - {IGNORED}
        )
        return columns

    def _row(self, record: tables.Record, usual: dict[str, str]) -> Row:
        try:
            columns = self._columns_of(record)
            text = None if columns.keys() & {"query", "messages"} else columns.get("text", columns.get("chosen"))
            if (
                text
                and "query" in usual
                and text in (usual.get("response"), usual.get("chosen"))
                and isinstance(record.fields[text], str)
            ):
                raise BadRow(f"`{text}` is the answer in other rows, but this one has no prompt")
            return record.place, self._example(record.fields, columns)
        except BadRow as error:
            return LeftOut(record.place, str(error), malformed=not isinstance(error, Unwanted))
        except RecursionError:
            return LeftOut(record.place, "the row is nested too deeply")

    def _example(self, fields: dict[str, Any], columns: dict[str, str]) -> Example:
        parts = {part: fields[name] for part, name in columns.items()}
        if self._purpose != "prompts":
            return (text_example if self._purpose == "text" else preference_example)(parts, self._seed)
        unused = sorted((name for name in fields if name not in columns.values()), key=self._renames.__contains__)
        others = {self._renames.get(name, name): fields[name] for name in unused if fields[name] is not None}
        example = prompt_example(parts, {name: value for name, value in others.items() if name != IGNORED})
        self.other_columns.update(example.extra)
        if self._needs_one_of and all(example.extra.get(name) in (None, "", []) for name in self._needs_one_of):
            raise BadRow("the accuracy reward needs an answer or a solution. Name yours with --columns NAME=answer")
        return example
