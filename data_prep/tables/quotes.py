"""Splits the lines of a table into cells, and decides for a whole file whether its quotes are CSV's or the text's.

Files with tabs or bars come in two kinds. Spreadsheets and pandas put quotes around some cells, as in a CSV. Other
programs quote nothing, so `"Stop"` means just that.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from trainyard.text_files import MAX_LINE_CHARACTERS

Quotes = Literal["auto", "csv", "text"]
NumberedLines = Iterator[tuple[int, str]]


@dataclass
class SplitRow:
    number: int
    lines: list[str]
    cells: list[str] | None
    """None if its quotes are not valid CSV."""


class Sign(Enum):
    """What a row says about the quotes of its file."""

    CSV = auto()  # a quoted cell holds a doubled quote, a separator or a line break
    TEXT = auto()  # it is not valid CSV
    BARE_QUOTE = auto()  # a quote inside a cell, which a CSV writer would have doubled
    NEEDLESS_QUOTES = auto()  # around a cell that a CSV writer would have left bare
    USUAL_QUOTES = auto()  # around every cell, or around one with a comma, as Excel puts them
    STRAY_OR_LONG = auto()  # whole rows between two stray quotes, or one cell of several lines


def split_as_text(lines: NumberedLines, separator: str) -> Iterator[SplitRow]:
    return (SplitRow(number, [line], line.split(separator)) for number, line in lines)


def split_as_csv(
    lines: NumberedLines, separator: str, max_lines: int, skips_spaces: bool, sign_of_a_row: re.Pattern[str]
) -> Iterator[SplitRow]:
    """A quoted cell may span lines, but not two with the `sign_of_a_row`. A stray quote costs only its own row."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    ahead: list[tuple[int, str]] = []

    def following_lines() -> Iterator[str]:
        for index in range(max_lines):
            if index == len(ahead):
                ahead.extend(itertools.islice(lines, 1))
            if index == len(ahead):
                return
            yield ahead[index][1] + "\n"

    while next(following_lines(), None) is not None:
        number, first_line = ahead[0]
        reader = csv.reader(following_lines(), delimiter=separator, strict=True, skipinitialspace=skips_spaces)
        try:
            cells = next(reader)
            row = SplitRow(number, [line for _, line in ahead[: reader.line_num]], cells)
        except csv.Error:
            row = SplitRow(number, [first_line], None)
        if len(row.lines) > 1 and len([line for line in row.lines if sign_of_a_row.search(line)]) > 1:
            row = SplitRow(number, [first_line], None)
        del ahead[: len(row.lines)]
        yield row


def find_signs(rows: Iterable[SplitRow], separator: str, width: int) -> dict[Sign, int]:
    """The first line with each sign, among rows that were split as CSV."""
    first_lines: dict[Sign, int] = {}
    for row in rows:
        if '"' in row.lines[0]:
            for sign in _signs_of(row, separator, width):
                first_lines.setdefault(sign, row.number)
    return first_lines


def _signs_of(row: SplitRow, separator: str, width: int) -> list[Sign]:
    if row.cells is None:
        return [Sign.TEXT]
    if len(row.lines) > 1:
        are_whole_rows = width > 1 and all(line.count(separator) + 1 >= width for line in row.lines if line)
        return [Sign.STRAY_OR_LONG if are_whole_rows else Sign.CSV]
    typed_cells = row.lines[0].split(separator)
    if len(typed_cells) != len(row.cells):
        return [Sign.CSV if len(row.cells) >= width else Sign.TEXT]
    signs = []
    quotes_every_cell = width > 1 and all(typed.lstrip(" ").startswith('"') for typed in typed_cells)
    for typed, cell in zip(typed_cells, row.cells, strict=True):
        is_quoted = typed.lstrip(" ") != cell.lstrip(" ")
        if '"' in cell:
            signs.append(Sign.CSV if is_quoted else Sign.BARE_QUOTE)
        elif is_quoted:
            is_usual = quotes_every_cell or not cell or "," in cell or ";" in cell
            signs.append(Sign.USUAL_QUOTES if is_usual else Sign.NEEDLESS_QUOTES)
    return signs


def split_cells(line: str, separator: str) -> list[str]:
    """The cells of one line. Quotes that are not valid CSV are taken as text."""
    if '"' in line:
        try:
            return next(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True))
        except csv.Error:
            pass
    return line.split(separator)
