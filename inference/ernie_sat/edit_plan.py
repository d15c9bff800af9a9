"""Compares a recording's words with the new text, and lays out the phones of the result."""

import bisect
import difflib
import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from data_prep.ernie_sat.alignment import Alignment, fitted, with_named_pauses
from data_prep.ernie_sat.lexicon import PAUSE, Lexicon, plain_word
from data_prep.rows import BadRow
from inference.ernie_sat.editing import Segment
from modeling.ernie_sat.config import PAUSES, SHORT_PAUSE
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.phones import spelled_as_in

_NOT_WORDS = ("", "<eps>", *PAUSES)
_PAUSE_SECONDS = 0.12
_OUTLIERS = 2
_TO_SAY_AGAIN = re.compile(r"(?<!\w)\*([^*]+)\*(?!\w)")


@dataclass
class Word:
    text: str
    start: int
    end: int
    """Positions among the segments."""


@dataclass
class Spoken:
    segments: list[Segment]
    words: list[Word]

    @classmethod
    def of(cls, alignment: Alignment, frames: int, source: ErnieSatFolder) -> "Spoken":
        features = source.config.features
        timed = with_named_pauses(alignment.timed_phones(frames, features))
        starts = [0, *itertools.accumulate(each.frames for each in timed)]
        words = [
            Word(plain_word(label), *(bisect.bisect_left(starts, features.frame_at(time)) for time in times))
            for label, *times in alignment.words
            if label not in _NOT_WORDS
        ]
        if not words:
            raise BadRow("the alignment has no tier `words`, or no word in it")
        segments, position = [], 0
        for phone, length in fitted(timed, frames, features):
            segments.append(Segment(spelled_as_in(source.phones, phone), length, position))
            position += length
        return cls(segments, words)

    def pronunciations(self) -> dict[str, list[str]]:
        said = {word.text: [segment.phone for segment in self.segments[word.start : word.end]] for word in self.words}
        return {word: phones for word, phones in said.items() if phones and "spn" not in phones}


def speaking_rate(segments: Sequence[Segment], usual: dict[str, float]) -> float:
    """How much longer than usual this speaker's phones are: a trimmed mean, or 1 for too few."""
    ratios = sorted(
        each.frames / usual[each.phone] for each in segments if each.phone not in PAUSES and usual.get(each.phone)
    )
    return statistics.mean(ratios[_OUTLIERS:-_OUTLIERS]) if len(ratios) > 2 * _OUTLIERS else 1.0


class Planner:
    def __init__(self, spoken: Spoken, source: ErnieSatFolder, lexicon: Lexicon, duration_scale: float = 1.0) -> None:
        self._spoken, self._source, self._lexicon = spoken, source, lexicon
        own = defaultdict(list)
        for segment in spoken.segments:
            if segment.phone not in PAUSES:
                own[segment.phone].append(segment.frames)
        if not own:
            raise BadRow("the alignment has no speech")
        # Upstream's models come without durations, so the recording's own stand in.
        usual, rate = source.statistics.durations, speaking_rate(spoken.segments, source.statistics.durations)
        lengths = {phone: statistics.mean(frames) for phone, frames in own.items()}
        lengths.update({phone: rate * frames for phone, frames in usual.items()})
        lengths[SHORT_PAUSE] = _PAUSE_SECONDS * source.config.features.frames_per_second
        self._lengths, self._scale = lengths, duration_scale
        self._any_length = statistics.mean(itertools.chain(*own.values()))

    def _say(self, words: Sequence[str]) -> list[Segment]:
        self._lexicon.check(words)
        known, segments = set(self._source.phones), []
        for word in words:
            pause = [name for name in PAUSES[1:] if name in known][:1]
            for phone in pause if word == PAUSE else self._lexicon.entries[word]:
                if (phone := spelled_as_in(known, phone)) not in known:
                    raise BadRow(
                        f"the model lacks the phone {phone} of {word!r}. Give a --lexicon in the model's phones"
                    )
                frames = self._scale * self._lengths.get(phone, self._any_length)
                segments.append(Segment(phone, max(math.floor(frames + 0.5), 1)))
        return segments

    def continuation(self, text: str) -> list[Segment]:
        words = self._lexicon.words(text)
        words = words[:-1] if words[-1:] == [PAUSE] else words
        if not words:
            raise BadRow("it has no words")
        return [*self._spoken.segments[: self._spoken.words[-1].end], *self._say(words)]

    def _marked_words(self, text: str) -> set[int]:
        """Their numbers among the text's words."""
        marked: set[int] = set()
        words_before = 0
        for index, part in enumerate(_TO_SAY_AGAIN.split(text)):  # Every second part stood between asterisks.
            count = len([word for word in self._lexicon.words(part) if word != PAUSE])
            if index % 2 == 1:
                marked.update(range(words_before, words_before + count))
            words_before += count
        return marked

    def edit(self, text: str) -> list[Segment]:
        """Words between asterisks are said anew, also where the recording has them."""
        tokens = self._lexicon.words(text)
        places = [index for index, token in enumerate(tokens) if token != PAUSE]
        if not places:
            raise BadRow("it has no words")
        old, segments = self._spoken.words, list(self._spoken.segments)
        marked = self._marked_words(text)
        wanted = [f"*{tokens[at]}*" if number in marked else tokens[at] for number, at in enumerate(places)]
        matcher = difflib.SequenceMatcher(None, [word.text for word in old], wanted, False)
        changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
        if not changes:
            raise BadRow("it has the same words as the recording. To have one said again, write it as *word*")
        for kind, first, stop, new_first, new_stop in reversed(changes):
            if kind == "delete":
                _delete(segments, old[first].start, old[stop - 1].end)
                continue
            words = tokens[places[new_first] : places[new_stop - 1] + 1]
            if kind == "replace":
                start, end = old[first].start, old[stop - 1].end
            elif first and tokens[places[new_first] - 1] != PAUSE:
                start = end = old[first - 1].end
            elif first < len(old):  # after the pause, where the text has one
                start = end = old[first].start
            else:
                start = end = old[-1].end
                words = [PAUSE, *words]
            segments[start:end] = self._say(words)
        return segments


def _delete(segments: list[Segment], start: int, end: int) -> None:
    """The phones that now meet are made anew, so that they flow into each other."""
    if start > 0 and end < len(segments) - 1 and {segments[start - 1].phone, segments[end].phone} <= {*PAUSES}:
        end += 1
    del segments[start:end]
    for index in (start - 1, start):
        if 0 <= index < len(segments) and segments[index].phone not in PAUSES:
            segments[index] = replace(segments[index], source=None)
