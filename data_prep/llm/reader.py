"""Streams the examples of a source, each with its place."""

import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path

from data_prep import tables
from data_prep.llm.records import TextRows, read_records
from data_prep.llm.shapes import ALIASES, KNOWN_COLUMNS, Example, UnclearColumns, find_columns, make_example
from data_prep.llm.sources import Source
from data_prep.rows import BadRow, LeftOut
from trainyard.errors import DataError

Row = tuple[str, Example] | LeftOut
_ROWS_THAT_DECIDE = 50


class Reader:
    def __init__(self, renames: Mapping[str, str], text_rows: TextRows, seed: int) -> None:
        self._renames, self._text_rows, self._seed = renames, text_rows, seed
        self._find_columns = lru_cache(maxsize=1024)(partial(find_columns, renames=renames))
        self.columns_seen: set[str] = set()
        self.unused_columns: set[str] = set()

    def read(self, source: Source) -> Iterator[Row]:
        for file, shown in source.files.items():
            records = read_records(Path(file), shown, KNOWN_COLUMNS | set(self._renames), self._text_rows)
            opening = list(itertools.islice(records, _ROWS_THAT_DECIDE))
            answer_columns = self._answer_columns(opening)
            for record in itertools.chain(opening, records):
                yield record if isinstance(record, LeftOut) else self._row(record, answer_columns)

    def _answer_columns(self, opening: list[tables.Record | LeftOut]) -> set[str | None]:
        """Columns that are unclear throughout are a mistake in the options, which skipping rows must not hide."""
        answers, unclear = [], []
        for record in opening:
            if isinstance(record, tables.Record):
                try:
                    answers.append(self._columns_of(record).get("response"))
                except UnclearColumns as error:
                    unclear.append(f"{record.place}: {error}")
        if len(unclear) > len(answers):
            raise DataError(unclear[0])
        return set(answers)

    def _columns_of(self, record: tables.Record) -> dict[str, str]:
        self.columns_seen.update(record.fields)
        # An empty answer is a fault to report, but a table of mixed shapes has empty `messages` cells.
        names = tuple(
            name
            for name, value in record.fields.items()
            if value is not None and (value != "" or name not in ALIASES["messages"])
        )
        columns = self._find_columns(names)
        self.unused_columns.update(set(names) - set(columns.values()) - set(self._renames))
        return columns

    def _row(self, record: tables.Record, answer_columns: set[str | None]) -> Row:
        try:
            columns = self._columns_of(record)
            if "text" in columns and columns["text"] in answer_columns:
                raise BadRow(f"`{columns['text']}` is the answer in other rows, but this one has no prompt")
            example = make_example({part: record.fields[name] for part, name in columns.items()}, self._seed)
        except BadRow as error:
            return LeftOut(record.place, str(error))
        except RecursionError:
            return LeftOut(record.place, "the row is nested too deeply")
        if not example.is_desirable:
            return LeftOut(record.place, "its label marks the answer as bad", malformed=False)
        return record.place, example
