"""Cuts text into words, and looks up their phones."""

import importlib.util
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from data_prep.rows import BadRow
from trainyard.errors import DataError, UserError
from trainyard.text_files import read_lines

PAUSE = ","
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_PAUSE_MARKS = ",.;:?!…\u2014\u3001\u3002"
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")  # Japanese and Chinese
_LONGEST_PART = 30


def english_dictionary() -> Path | None:
    """The CMU dictionary that comes with pocketsphinx, if that is installed."""
    if importlib.util.find_spec("pocketsphinx") is None:
        return None
    from pocketsphinx import get_model_path

    return Path(get_model_path("en-us/cmudict-en-us.dict"))


def plain_word(word: str) -> str:
    return unicodedata.normalize("NFKC", word).lower().replace("\u2019", "'")


def _is_spoken(character: str) -> bool:
    return unicodedata.category(character)[0] not in "PZC" or character in "%&#@"


class Lexicon:
    """Lines of `word phone phone ...`, as MFA and CMUdict have them. The first entry for a word wins."""

    def __init__(self, paths: Sequence[str | Path] = ()) -> None:
        self.entries: dict[str, list[str]] = {}
        for path in map(Path, paths):
            for number, line in read_lines(path):
                cells = line.partition(" #")[0].split()
                if not cells or cells[0].startswith(";;;"):
                    continue
                phones = [cell for cell in cells[1:] if not re.fullmatch(r"[0-9]+\.[0-9]+", cell)]  # MFA's odds
                if not phones or re.search(r"\w[,;]\w", cells[0]):
                    raise DataError(f"{path}:{number}: expected a word and its phones, with spaces or tabs between")
                word = plain_word(re.sub(r"\([0-9]+\)$", "", cells[0]))
                self.entries.setdefault(word, [unicodedata.normalize("NFC", phone) for phone in phones])

    @classmethod
    def with_english(cls, paths: Sequence[str]) -> Self:
        if missing := [path for path in paths if not Path(path).is_file()]:
            raise UserError(f"--lexicon: {missing[0]} does not exist")
        return cls([*paths, *filter(None, [english_dictionary()])])

    def words(self, text: str) -> list[str]:
        """With PAUSE where punctuation asks for one. A word that has no entry is given as it stands."""
        words: list[str] = []
        for chunk in re.split(r"\s+|(?<=[;:?!…\u2014\u3001\u3002])|(?<=,)(?![0-9])", plain_word(text)):
            spoken = [index for index, character in enumerate(chunk) if _is_spoken(character)]
            start, end = (spoken[0], spoken[-1] + 1) if spoken else (0, 0)
            if spoken:
                whole = chunk[start : end + 1]  # such as `a.m.` and `goin'`
                words += self._parts(chunk[start:end] if chunk[start:end] in self.entries else whole, end - start)
            if words and words[-1] != PAUSE and any(mark in chunk[end:] for mark in _PAUSE_MARKS):
                words.append(PAUSE)
        return words

    def _parts(self, written: str, length: int) -> list[str]:
        if written in self.entries:
            return [written]
        word = written[:length]
        if word in "0123456789" and length == 1 and _DIGITS[int(word)] in self.entries:
            return [_DIGITS[int(word)]]
        if len(parts := re.split(r"[-\u2010\u2013/]+|\.{2,}", word)) > 1:
            return [each for part in parts if part for each in self._parts(part, len(part))]
        return self._longest_matches(word) if _UNSPACED.search(word) else [word]

    def _longest_matches(self, text: str) -> list[str]:
        words: list[str] = []
        start = 0
        while start < len(text):
            ends = range(min(len(text), start + _LONGEST_PART), start, -1)
            end = next((end for end in ends if text[start:end] in self.entries), start + 1)
            words += filter(lambda word: any(map(_is_spoken, word)), [text[start:end]])
            start = end
        return words

    def check(self, words: Sequence[str]) -> None:
        if unknown := [word[:50] for word in dict.fromkeys(words) if word != PAUSE and word not in self.entries]:
            advice = "Spell numbers out, and give other words in --lexicon"
            if english_dictionary() is None:
                advice += "; for English, pip install pocketsphinx"
            raise BadRow(f"unknown word(s): {', '.join(unknown[:20])}. {advice}")
