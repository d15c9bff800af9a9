"""Tells a text file with a document on each line from prose that is wrapped at a margin."""

import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from data_prep.data_warnings import warn
from trainyard.errors import DataError
from trainyard.text_files import numbered_lines

_LINES_THAT_DECIDE = 2000
_MARGINS = range(30, 131)  # in columns
_FULL_LINE = 0.7  # of the margin
_MOST_LINES_IN_A_PARAGRAPH = 40
_ENDS_A_SENTENCE = re.compile(r"""[.!?\u2026\u3002\uff01\uff1f\u0964\u061f]["')\]\u2019\u201d\u00bb\u300d]*$""")
_HOLDS_A_SENTENCE_END = re.compile(r"""[.!?\u0964\u061f]["')\u2019\u201d\u00bb]* +\w|[\u3002\uff01\uff1f].""")


def document_unit(path: Path) -> Literal["line", "paragraph"]:
    """Stops where the lines are wrapped, but nothing says where a document ends."""
    lines = [line.rstrip()[: _MARGINS.stop] for _, line in itertools.islice(numbered_lines(path), _LINES_THAT_DECIDE)]
    paragraphs = [list(group) for is_filled, group in itertools.groupby(lines, bool) if is_filled]
    breaks = [pair for paragraph in paragraphs for pair in itertools.pairwise(paragraph)]
    if not breaks:
        return "line"
    widths = sorted(_width(line) for line, _ in breaks)
    margin = widths[len(widths) * 9 // 10]

    def is_wrapped(line: str) -> bool:
        return _width(line) >= _FULL_LINE * margin and not _ENDS_A_SENTENCE.search(line)

    if margin not in _MARGINS or _share(is_wrapped(line) for line, _ in breaks) < 0.4:
        return "line"

    # Records of like length reach a margin too. But they form no paragraphs, and no sentence runs on through them.
    are_short = statistics.median(map(len, paragraphs)) <= _MOST_LINES_IN_A_PARAGRAPH
    end_early = len(paragraphs) > 1 and _share(not is_wrapped(paragraph[-1]) for paragraph in paragraphs) >= 0.5
    has_sentences = _share(bool(_HOLDS_A_SENTENCE_END.search(line)) for line in lines if line) >= 0.1
    runs_on = has_sentences and _share(_may_continue(following) for _, following in breaks) >= 0.4
    if are_short and (end_early or runs_on):
        warn(path, "its lines are wrapped prose, so each paragraph is a document. --txt_rows chooses otherwise")
        return "paragraph"
    if runs_on:
        raise DataError(
            f"{path}: its lines break in mid-sentence, and few empty lines mark paragraphs. "
            "Add --txt_rows file to read it as one document, or --txt_rows line if each line is one"
        )
    return "line"


def _width(line: str) -> int:
    if line.isascii():
        return len(line)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


def _may_continue(line: str) -> bool:
    first = line.lstrip()[0]
    return first.isalpha() and not first.isupper()


def _share(marks: Iterable[bool]) -> float:
    return statistics.fmean(marks)
