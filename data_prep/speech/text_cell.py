"""Decides which cells hold the text and the speaker, in a list of recordings that has no header.

Such lists come as `id|text`, `id|text|normalized text`, `id|text|speaker`, `id|speaker|text` and
`path|speaker|language|text`. The choice is made once, from all the lines. If they do not settle it, the user must.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from data_prep.speech.reading import flag_for
from data_prep.speech.utterance import excerpt
from trainyard import data_rules
from trainyard.errors import DataError

WRITTEN, NORMALIZED = 2, 3
"""LJSpeech's cells. All cells are counted from 1 here, as the user counts them."""

_GPT_SOVITS_SPEAKER, _GPT_SOVITS_LANGUAGE, _GPT_SOVITS_TEXT = 2, 3, 4
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_][a-z]{2})?|yue", re.IGNORECASE)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese put no spaces between words.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")
_UNSPACED_SENTENCE = re.compile(rf"[{_UNSPACED}]{{5}}")
_SENTENCE_END = re.compile("[.!?…\u3002\uff01\uff1f][\"'”»)]*$")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_MOST_DISTINCT = 10_000
_INSPECTED_CHARACTERS = 500
_MOST_LINES_OF_ONE_TEXT = 200


@dataclass
class TextCell:
    number: int
    width: int
    """How many cells a line may fill. A line with more has a stray separator in its text."""
    is_normalized: bool = False
    """Whether the cell before it holds the text as written, which stands in where this one is empty."""


@dataclass
class _Cell:
    """What the lines have in one of their cells."""

    example: str = ""
    filled: int = 0
    numbers: int = 0
    sentences: int = 0
    language_codes: int = 0
    distinct: set[int] = field(default_factory=set)

    def add(self, value: str) -> None:
        self.example = self.example or value
        self.filled += 1
        if _NUMBER.fullmatch(value):
            self.numbers += 1
        if _LANGUAGE_CODE.fullmatch(value):
            self.language_codes += 1
        if _is_like_a_sentence(value):
            self.sentences += 1
        if len(self.distinct) < _MOST_DISTINCT:
            self.distinct.add(hash(value))

    @property
    def holds_sentences(self) -> bool:
        return self.sentences > self.filled / 2

    @property
    def holds_numbers(self) -> bool:
        return self.numbers == self.filled

    @property
    def varies(self) -> bool:
        return len(self.distinct) > 1

    @property
    def repeats(self) -> bool:
        """A speaker or a language comes again and again, where a text seldom does."""
        return len(self.distinct) < _MOST_DISTINCT and len(self.distinct) <= self.filled / 2


def choose_text_cell(path: Path, lines: Iterable[list[str]], needs_text: bool) -> TextCell:
    """`lines` are the cells of each line, of which the first names the recording."""
    cells: dict[int, _Cell] = defaultdict(_Cell)
    line_count = 0
    alike = 0
    unlike = 0
    for line in lines:
        line_count += 1
        values = {number: value[:_INSPECTED_CHARACTERS] for number, value in enumerate(line[1:], 2) if value}
        for number, value in values.items():
            cells[number].add(value)
        if WRITTEN in values and NORMALIZED in values:
            shared = share_of_words_kept(values[WRITTEN], values[NORMALIZED])
            if shared is not None and shared >= 0.5:
                alike += 1
            elif shared is not None:
                unlike += 1

    usual = {number: cell for number, cell in sorted(cells.items()) if cell.filled >= line_count / 2}
    width = max(usual, default=WRITTEN)
    if _is_gpt_sovits(usual):
        return TextCell(_GPT_SOVITS_TEXT, width)

    is_normalized = alike > unlike or (NORMALIZED in cells and NORMALIZED not in usual and unlike == 0)
    if is_normalized and WRITTEN in usual:
        usual.pop(NORMALIZED, None)
    number = _likeliest(path, usual)
    if needs_text and not data_rules.is_earlier_run():
        _refuse_one_text(path, number, cells[number])
    if is_normalized and WRITTEN in usual and number == WRITTEN:
        return TextCell(NORMALIZED, max(width, NORMALIZED), is_normalized=True)
    return TextCell(number, width)


def _refuse_one_text(path: Path, number: int, cell: _Cell) -> None:
    """Such a list is nearly always `id|speaker`. A short one only gets a warning, once its rows are read."""
    if cell.filled > _MOST_LINES_OF_ONE_TEXT and not cell.varies:
        raise DataError(
            f"{path}: cell {number} holds {excerpt(cell.example)} on all {cell.filled:,} lines, so it is more likely a "
            f"speaker than the text. Give a list with the transcripts. If every clip does say that, give "
            f"{flag_for(str(number), 'text')}"
        )


def choose_speaker_cell(lines: Iterable[list[str]], taken: Collection[int]) -> int | None:
    """GPT-SoVITS's second cell, or else the only one that is not `taken` and repeats a name."""
    cells: dict[int, _Cell] = defaultdict(_Cell)
    for line in lines:
        for number, value in enumerate(line, 1):
            if value:
                cells[number].add(value[:_INSPECTED_CHARACTERS])
    if _is_gpt_sovits(cells):
        return None if _GPT_SOVITS_SPEAKER in taken else _GPT_SOVITS_SPEAKER
    with_names = [
        number
        for number, cell in cells.items()
        if number not in taken and cell.repeats and not cell.holds_sentences and cell.language_codes < cell.filled
    ]
    return with_names[0] if len(with_names) == 1 else None


def _is_gpt_sovits(cells: dict[int, _Cell]) -> bool:
    if _GPT_SOVITS_LANGUAGE not in cells or _GPT_SOVITS_TEXT not in cells:
        return False
    if WRITTEN in cells and cells[WRITTEN].holds_sentences:
        return False
    language = cells[_GPT_SOVITS_LANGUAGE]
    return language.language_codes > language.filled / 2


def _likeliest(path: Path, cells: dict[int, _Cell]) -> int:
    if not cells.keys() - {WRITTEN}:
        return WRITTEN

    with_sentences = [number for number, cell in cells.items() if cell.holds_sentences]
    with_words = [number for number, cell in cells.items() if not cell.holds_numbers]
    if len(with_sentences) == 1:
        # One sentence on every line, beside a cell that varies, is more likely a description of the voice.
        (number,) = with_sentences
        if cells[number].varies or not any(cell.varies for cell in cells.values()):
            return number
    elif len(with_words) == 1:
        # Words that repeat are a speaker's name, unless they spell out the numbers beside them.
        (number,) = with_words
        counts = {len(cell.distinct) for cell in cells.values()}
        spells_numbers = len(cells) > 1 and len(counts) == 1 and cells[number].varies
        if spells_numbers or not cells[number].repeats:
            return number

    examples = ", and ".join(f"cell {number} holds {excerpt(cell.example)}" for number, cell in list(cells.items())[:5])
    choices = " or ".join(flag_for(str(number), "text") for number in list(cells)[:5])
    raise DataError(f"{path}: it is not clear which cell is the text: {examples}. Choose with {choices}")


def _is_like_a_sentence(value: str) -> bool:
    if _SENTENCE_END.search(value) or _UNSPACED_SENTENCE.search(value):
        return True
    words = [word for word in value.split() if _WORD.search(word)]
    is_like_a_name = len(words) <= 3 and value.istitle()
    return len(words) > 1 and not is_like_a_name


def share_of_words_kept(written: str, normalized: str) -> float | None:
    """None if the written text has no words, as `1984` has none."""
    if written == normalized:
        return 1.0
    words = set(_WORD.findall(written.casefold()))
    if not words:
        return None
    return len(words.intersection(_WORD.findall(normalized.casefold()))) / len(words)
