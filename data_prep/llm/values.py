"""Reads single values of a row: text, lists that were saved as text, and marks of true or false."""

import ast
import io
import itertools
import json
import re
import tokenize
import warnings
from decimal import Decimal
from typing import Any

from data_prep.rows import BadRow
from data_prep.tables.json_files import TypedNumber
from trainyard.text_files import NOT_UTF8, is_unicode

TEXT_PART_TYPES = ("text", "input_text", "output_text")
MEDIA_NAME = re.compile(r"(input_)?(image|img|audio|video)s?(_(url|path|file|base64))?s?")
"""Of a column, a key of a turn, or a type of part."""
_QUOTES_IN_A_ROW = re.compile(r"""["']\s+["']""")


def is_empty(value: Any) -> bool:
    """pandas writes NaN for nothing."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def parse_cell(value: Any, what: str) -> Any:
    """Lists and objects may come as JSON text, or as the Python literals that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_float=TypedNumber)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadRow(f"{what} is neither JSON nor a Python literal: {value[:60]!r}") from None
    if _lacks_commas(value.strip()):
        raise BadRow(f"{what} is a list without commas, as NumPy prints one. Save the data as JSONL or Parquet")
    return parsed


def _lacks_commas(literal: str) -> bool:
    """Python would read `['a' 'b']` as `['ab']`."""
    if not _QUOTES_IN_A_ROW.search(literal):
        return False
    tokens = tokenize.generate_tokens(io.StringIO(literal).readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    return (tokenize.STRING, tokenize.STRING) in itertools.pairwise(kinds)


def as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value, dict) and is_empty(value):
        return []
    value = parse_cell(value, what)
    if not isinstance(value, list | dict):
        raise BadRow(f"{what} must be a list")
    return value if isinstance(value, list) else [value]


def as_text(value: Any, what: str) -> str:
    """Text, a number as it was typed, or a list of parts of the type `text`."""
    if isinstance(value, str):
        if not is_unicode(value):
            raise BadRow(NOT_UTF8)
        return value
    if is_empty(value) and not isinstance(value, dict):
        return ""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(text_of_part(part, what) for part in value)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise BadRow(f"{what} must be text, not {type(value).__name__}")
    return str(value)


def part_type(part: dict[str, Any]) -> str:
    """A part without a type has a single key, which stands for it."""
    if part.get("type") is None and len(part) == 1:
        return next(iter(part))
    return str(part.get("type"))


def text_of_part(part: dict[str, Any], what: str) -> str:
    kind = part_type(part)
    if MEDIA_NAME.fullmatch(kind):
        raise BadRow(f"{what} has a part of the type {kind}; only text is trained on")
    if kind not in TEXT_PART_TYPES:
        raise BadRow(f"{what} has a part of the unknown type {kind[:40]!r}, with the keys {', '.join(part)[:200]}")
    for key in ("text", "value"):
        if isinstance(part.get(key), str):
            return as_text(part[key], what)
    raise BadRow(f"{what} has a part of the type {kind} with no string under `text` or `value`")
