"""Praat's TextGrid files. The long and the short form hold the same values; the long one only adds their names."""

import re
import unicodedata
from pathlib import Path

from data_prep.ernie_sat.alignment import Alignment, Interval
from trainyard.errors import DataError
from trainyard.text_files import read_text

SUFFIX = ".textgrid"
MAX_BYTES = 64 * 2**20
# A quoted text, a comment, an index such as [3], or a word.
_TOKEN = re.compile(r'"(?P<text>[^"]*(?:""[^"]*)*)"|![^\n]*|\[[0-9 ]*\]|(?P<word>[^\s="\[]+|")')
_OVERLAP_SECONDS = 1e-3


class _Values:
    def __init__(self, path: Path) -> None:
        self._path, self._content = path, read_text(path)
        self._tokens, self._position = _TOKEN.finditer(self._content), 0

    def fail(self, reason: str) -> DataError:
        return DataError(f"{self._path}:{self._content.count(chr(10), 0, self._position) + 1}: {reason}")

    def _next(self) -> re.Match[str]:
        for token in self._tokens:
            self._position = token.start()
            if token["text"] is not None or re.match(r'[-+.0-9"]', token["word"] or ""):
                return token
        raise self.fail("the TextGrid ends too early")

    def text(self) -> str:
        if (token := self._next())["text"] is None:
            raise self.fail(f"expected a text in quotes, not {token[0][:40]}")
        return unicodedata.normalize("NFC", " ".join(token["text"].replace('""', '"').split()))

    def number(self) -> float:
        token = self._next()
        try:
            if abs(value := float(token[0])) < 1e9:
                return value
        except ValueError:
            pass
        raise self.fail(f"expected a number such as 0.25, not {token[0][:40]}")


def read_textgrid(path: Path) -> Alignment:
    """The tiers `phones` and, if it is there, `words`."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path}:1: a TextGrid may have at most 64 MiB")
    values = _Values(path)
    if not values.text().startswith("ooTextFile") or values.text() != "TextGrid":
        raise values.fail("not a TextGrid in text form")
    values.number(), values.number()
    tiers = [_read_tier(values) for _ in range(int(values.number()))]

    def named(kind: str) -> list[list[Interval]]:
        # With several speakers, MFA names them `speaker - phones`.
        return [tier for name, tier in tiers if re.search(rf"(^|[^a-z]){kind}s?$", name.lower())]

    phones, words = named("phone"), named("word")
    if len(phones) != 1:
        problem = "several speakers' phones; cut it into utterances" if phones else "no tier named `phones`"
        raise DataError(f"{path}:1: it has {problem}. Its tiers are: {', '.join(name for name, _ in tiers)[:300]}")
    return Alignment(phones[0], words[0] if words else [])


def _read_tier(values: _Values) -> tuple[str, list[Interval]]:
    kind, name = values.text(), values.text()
    if kind not in ("IntervalTier", "TextTier"):
        raise values.fail(f"expected an IntervalTier, not {kind[:40]!r}")
    values.number(), values.number()
    intervals: list[Interval] = []
    for _ in range(int(values.number())):
        if kind == "TextTier":
            values.number(), values.text()
            continue
        start, end = values.number(), values.number()
        if end < start or start < (intervals[-1].end if intervals else 0) - _OVERLAP_SECONDS:
            raise values.fail(f"the interval from {start:g} to {end:g} s is out of order")
        intervals.append(Interval(values.text(), start, end))
    return name, intervals
