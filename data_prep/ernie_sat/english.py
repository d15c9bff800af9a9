"""English that a dictionary does not have: numbers, by inflect, and new words, by eSpeak NG."""

import importlib.util
import logging
import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from data_prep.ernie_sat.lexicon import PAUSE, Lexicon, english_dictionary
from data_prep.rows import BadRow

logger = logging.getLogger(__name__)
_NUMBER = re.compile(
    r"(?P<currency>[$\u00a3\u20ac])?(?P<whole>[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.(?P<fraction>[0-9]+))?"
    r"(?P<ending>st|nd|rd|th|%)?"
)
_MINUS = re.compile(r"(?<!\S)[-\u2212](?=[0-9])")
_CURRENCIES = {"$": ("dollar", "cent"), "\u00a3": ("pound", "penny"), "\u20ac": ("euro", "cent")}
_SIGNS = {"%": "percent", "&": "and", "+": "plus", "@": "at", "=": "equals"}
_YEARS = range(1100, 2100)
_MOST_DIGITS = 15
_LATIN_WORD = re.compile(r"[a-z\u00df-\u00f6\u00f8-\u017f'.]{1,50}")
_IPA_AND_ARPABET = """
p P, b B, t T, d D, k K, ɡ G, f F, v V, θ TH, ð DH, s S, z Z, ʃ SH, ʒ ZH, h HH, tʃ CH, dʒ JH, m M, n N, ŋ NG, l L,
ɹ R, r R, w W, j Y, ɾ T, ʔ T, x K, ɬ L, ɪ IH, ᵻ IH, i IY, ɛ EH, e EH, æ AE, a AE, ɑ AA, ɔ AO, o AO, ʊ UH, u UW, ʌ AH,
ə AH, ɐ AH, ɚ ER, ɜ ER, eɪ EY, aɪ AY, ɔɪ OY, oʊ OW, aʊ AW, n̩ AH N, ɑ̃ AA N, ɔ̃ AO N
"""  # noqa: RUF001
_ARPABET = {ipa: phones for ipa, *phones in map(str.split, _IPA_AND_ARPABET.split(","))}
_IPA_SOUND = re.compile("|".join(sorted(_ARPABET, key=len, reverse=True)))


class EnglishLexicon(Lexicon):
    """For a person who sees what it chose. Training leaves a row out instead, since no one would check its guess."""

    def words(self, text: str) -> list[str]:
        if english_dictionary() is None:
            return super().words(text)
        words = super().words(_MINUS.sub("minus ", text))
        return [spoken for word in words for spoken in self._spelled_out(word)]

    def _spelled_out(self, word: str) -> list[str]:
        if word == PAUSE or word in self.entries:
            return [word]
        if word in _SIGNS:
            return [_SIGNS[word]]
        spelled = _NUMBER.sub(lambda number: f" {_say_number(number)} ", word)  # It may be a part, as in `a380`.
        return re.findall(r"[^\s,-]+", spelled)

    def check(self, words: Sequence[str]) -> None:
        new_words = [word for word in dict.fromkeys(words) if word not in self.entries and _LATIN_WORD.fullmatch(word)]
        if new_words and not _has_espeak():
            raise BadRow(
                f"unknown word(s): {', '.join(new_words[:20])}. Give them in --lexicon, or have them guessed with the "
                "`pronounce` extra: pip install phonemizer espeakng-loader"
            )
        for word in new_words:
            phones = guess_phones(word)
            if phones:
                logger.warning("%s is in no lexicon, and is taken to be %s", word, " ".join(phones))
                self.entries[word] = phones
        super().check(words)


@cache
def _inflect() -> Any:
    import inflect  # It takes a second to import.

    return inflect.engine()


def _say_number(number: re.Match[str]) -> str:
    engine = _inflect()
    whole = number["whole"].replace(",", "")
    fraction = number["fraction"]
    is_a_code = len(whole) > _MOST_DIGITS or (len(whole) > 1 and whole.startswith("0"))
    words = _digit_by_digit(whole) if is_a_code else engine.number_to_words(whole, andword="")
    if number["ending"] not in (None, "%"):
        return engine.ordinal(words)
    is_bare = number[0] == whole and not is_a_code
    if is_bare and int(whole) in _YEARS and int(whole) % 1000 >= 10:
        century, year = divmod(int(whole), 100)
        rest = engine.number_to_words(year) if year >= 10 else f"oh {engine.number_to_words(year)}"
        return f"{engine.number_to_words(century)} {rest if year else 'hundred'}"

    unit, small_unit = _CURRENCIES.get(number["currency"], ("", ""))
    if unit and fraction and len(fraction) == 2:
        cents = f"{engine.number_to_words(int(fraction))} {engine.plural(small_unit, int(fraction))}"
        return f"{words} {engine.plural(unit, whole)} {cents if int(fraction) else ''}"
    if fraction:
        words += f" point {_digit_by_digit(fraction)}"
    if unit:
        words += f" {engine.plural(unit, 2 if fraction else whole)}"
    return f"{words} percent" if number["ending"] else words


def _digit_by_digit(digits: str) -> str:
    return " ".join(_inflect().number_to_words(digit) for digit in digits)


def _has_espeak() -> bool:
    return all(importlib.util.find_spec(name) for name in ("phonemizer", "espeakng_loader"))


@cache
def _espeak() -> Any:
    import espeakng_loader
    from phonemizer.backend import EspeakBackend

    os.environ["ESPEAK_DATA_PATH"] = espeakng_loader.get_data_path()
    EspeakBackend.set_library(espeakng_loader.get_library_path())
    return EspeakBackend("en-us", language_switch="remove-flags")


def guess_phones(word: str) -> list[str]:
    """In ARPAbet without stress, as the dictionary has them."""
    from phonemizer.separator import Separator

    (ipa,) = _espeak().phonemize([word], Separator(phone=" ", word="|"), strip=True)
    return [phone for sound in _IPA_SOUND.findall(ipa) for phone in _ARPABET[sound]]
