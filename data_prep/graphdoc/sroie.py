"""SROIE: a text line a row, and the key fields as strings, from which the lines' labels are inferred."""

import difflib
import re
from pathlib import Path
from typing import Any

from data_prep.graphdoc.regions import Ocr, Region, as_box
from modeling.graphdoc.config import OTHER
from trainyard import text_files
from trainyard.errors import DataError

FIELDS = ("company", "address", "date", "total")
_NUMBER = r'\s*"?(-?[0-9]+(?:\.[0-9]+)?)"?\s*'
_ROW = re.compile(rf"{_NUMBER}([,;\t])" + rf"{_NUMBER}\2" * 6 + rf"{_NUMBER}(?:\2(.*))?")
_LEAST_LIKENESS = 0.8
_MOST_LINES = 6
_LONGEST_FIELD = 1000


def is_row(line: str) -> bool:
    return bool(_ROW.fullmatch(line))


def is_key_fields(content: Any) -> bool:
    return isinstance(content, dict) and bool(content) and set(content) <= set(FIELDS)


def read_lines(path: Path) -> Ocr:
    regions = []
    for number, line in text_files.read_lines(path):
        if not line.strip(",;\t "):
            continue
        if not (row := _ROW.fullmatch(line)):
            raise DataError(f"{path}:{number}: expected eight corner numbers, then the text")
        text = row[10] or ""
        if len(text) > 1 and text[0] == text[-1] == '"' and re.search(f'[{row[2]}"]', text[1:-1]):  # by a spreadsheet
            text = text[1:-1].replace('""', '"')
        regions.append(Region(" ".join(text.split()), as_box([row[1], *row.groups()[2:9]])))
    return Ocr(regions)


def apply_key_fields(ocr: Ocr, fields: dict[str, Any]) -> None:
    for region in ocr.regions:
        region.label = OTHER
    texts = [re.sub(r"\s", "", region.text.lower()) for region in ocr.regions]
    for name in FIELDS:
        if not (wanted := re.sub(r"\s", "", str(fields.get(name) or "").lower())[:_LONGEST_FIELD]):
            continue
        lines = _run_like(wanted, texts) if name in ("company", "address") else _lines_with(wanted, texts, name)
        if not lines:
            ocr.notes.append(f"no line matches its {name}")
        for index in lines:
            ocr.regions[index].label, texts[index] = name, ""


def _run_like(wanted: str, texts: list[str]) -> list[int]:
    """The lines in a row that read most like the field, which often differs in a few letters."""
    matcher, best, least = difflib.SequenceMatcher(b=wanted, autojunk=False), [], _LEAST_LIKENESS
    for start in range(len(texts)):
        for stop in range(start + 1, min(start + _MOST_LINES, len(texts)) + 1):
            if not texts[stop - 1]:
                break
            matcher.set_seq1("".join(texts[start:stop]))
            if matcher.real_quick_ratio() > least and matcher.quick_ratio() > least and matcher.ratio() > least:
                best, least = [*range(start, stop)], matcher.ratio()
    return best


def _lines_with(wanted: str, texts: list[str], name: str) -> list[int]:
    if name == "date":
        return [index for index, text in enumerate(texts) if wanted in text]
    # The same amount is often a price and the cash paid as well.
    amount = re.compile(rf"(?<![0-9])(?<![0-9][.,]){re.escape(re.sub('^[^0-9]+', '', wanted) or wanted)}(?![0-9])")
    found = [index for index, text in enumerate(texts) if amount.search(text)]
    named = [index for index in found if re.search("(?<!sub)total", "".join(texts[max(index - 1, 0) : index + 1]))]
    return (named or found)[-1:]
