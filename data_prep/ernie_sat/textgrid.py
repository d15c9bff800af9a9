"""Praat's TextGrid files. The long and the short form hold the same values; the long one only adds their names."""

import math
import re
import unicodedata
from pathlib import Path

from data_prep.data_warnings import warn
from data_prep.ernie_sat.alignment import Alignment, Interval
from trainyard.errors import DataError
from trainyard.text_files import read_text

SUFFIX = ".textgrid"
MAX_BYTES = 64 * 2**20
# A quoted text, a comment, an index such as [3], or a word.
_TOKEN = re.compile(r'"(?P<text>[^"]*(?:""[^"]*)*)"|![^\n]*|\[[0-9 ]*\]|(?P<word>[^\s="\[]+|")')
# With several speakers, MFA names a tier `speaker - phones`.
_PHONES_TIER = re.compile(r"(^|[^a-z])phones?$", re.IGNORECASE)
_WORDS_TIER = re.compile(r"(^|[^a-z])words?$", re.IGNORECASE)
_OVERLAP_SECONDS = 1e-3
_LARGEST_NUMBER = 1e9


class _Values:
    """The file's numbers and quoted texts, one after the other."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._content = read_text(path)
        self._tokens = filter(_is_value, _TOKEN.finditer(self._content))
        self._position = 0

    def fail(self, reason: str) -> DataError:
        line = self._content.count("\n", 0, self._position) + 1
        return DataError(f"{self._path}:{line}: {reason}")

    def _next(self) -> re.Match[str]:
        token = next(self._tokens, None)
        if token is None:
            raise self.fail("the TextGrid ends too early")
        self._position = token.start()
        return token

    def text(self) -> str:
        token = self._next()
        if token["text"] is None:
            raise self.fail(f"expected a text in quotes, not {token[0][:40]}")
        return unicodedata.normalize("NFC", " ".join(token["text"].replace('""', '"').split()))

    def number(self) -> float:
        token = self._next()
        try:
            value = float(token[0])
        except ValueError:
            value = math.inf
        if not abs(value) < _LARGEST_NUMBER:
            raise self.fail(f"expected a number such as 0.25, not {token[0][:40]}")
        return value

    def has_more(self) -> bool:
        return next(self._tokens, None) is not None


def _is_value(token: re.Match[str]) -> bool:
    return token["text"] is not None or bool(re.match(r'[-+.0-9"]', token["word"] or ""))


def read_textgrid(path: Path) -> Alignment:
    """Reads the tier `phones` and, if it is there, `words`."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path}:1: a TextGrid may have at most 64 MiB")
    values = _Values(path)
    if not values.text().startswith("ooTextFile") or values.text() != "TextGrid":
        raise values.fail("not a TextGrid in text form")
    _start = values.number()
    end = values.number()
    tiers = [_read_tier(values) for _ in range(int(values.number()))]
    if values.has_more():
        raise values.fail("the TextGrid has more tiers or intervals than its `size` lines say")

    phones = [tier for name, tier in tiers if _PHONES_TIER.search(name)]
    words = [tier for name, tier in tiers if _WORDS_TIER.search(name)]
    if len(phones) != 1:
        problem = "several speakers' phones; cut it into utterances" if phones else "no tier named `phones`"
        raise DataError(f"{path}:1: it has {problem}. Its tiers are: {', '.join(name for name, _ in tiers)[:300]}")
    for name, _ in tiers:
        if not _PHONES_TIER.search(name) and not _WORDS_TIER.search(name):
            warn(path, f"the tier `{name[:100]}` is not used")
    return Alignment(phones[0], words[0] if words else [], seconds=end)


def _read_tier(values: _Values) -> tuple[str, list[Interval]]:
    kind = values.text()
    name = values.text()
    if kind not in ("IntervalTier", "TextTier"):
        raise values.fail(f"expected an IntervalTier, not {kind[:40]!r}")
    _tier_start = values.number()
    _tier_end = values.number()
    intervals: list[Interval] = []
    for _ in range(int(values.number())):
        if kind == "TextTier":
            _time = values.number()
            _mark = values.text()
            continue
        start = values.number()
        end = values.number()
        previous_end = intervals[-1].end if intervals else 0
        if end < start or start < previous_end - _OVERLAP_SECONDS:
            raise values.fail(f"the interval from {start:g} to {end:g} s is out of order")
        intervals.append(Interval(values.text(), start, end))
    return name, intervals
