"""Keeps a spreadsheet from running the text in a CSV as a formula, by an apostrophe that our readers take off again."""

import re

MARK_OF_GUARDED_TABLE = "cut_from"
"""Only the tables that we write have this column. In any other, an apostrophe is part of the text."""

# Where Excel parts cells at semicolons, a new cell also starts after each of those.
_CELL_START = r"(?:^|(?<=;))"
# Apostrophes that are there already get one more, so that taking one off is always right.
_FORMULA = "(?='*[=+@\uff1d\uff0b\uff20\uff0d\t\r-])"
_UNGUARDED = re.compile(_CELL_START + _FORMULA)
_GUARDED = re.compile(_CELL_START + "'" + _FORMULA)


def guarded(text: str) -> str:
    return _UNGUARDED.sub("'", text)


def unguarded(cell: str) -> str:
    return _GUARDED.sub("", cell)
