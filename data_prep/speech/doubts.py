"""Warns of utterances that are well formed, but unlikely to be what the user meant."""

import re
from collections import OrderedDict
from pathlib import Path

from data_prep.data_warnings import warn
from data_prep.speech.utterance import END_OF_PROMPT, Utterance

_PLACEHOLDER = re.compile(
    r"\{\{.{0,50}?\}\}|^(todo|tbd|n/a|nan|null|#n/a|#name\?|#ref!|<text>|\{text\})$", re.IGNORECASE
)
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_REMEMBERED_CLIPS = 10_000
_ROWS_THAT_SHOULD_DIFFER = 10
_MOST_CHARACTERS_PER_SECOND = 150  # The fastest speakers reach about a third of this.


class Doubts:
    """Sees the utterances of one file or folder, in order."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._text_by_clip: OrderedDict[tuple[Path, float, float | None], int] = OrderedDict()
        self._first_texts: set[str] = set()
        self._count = 0

    def inspect(self, row: Utterance) -> None:
        self._count += 1
        if len(self._first_texts) < 2:
            self._first_texts.add(row.text)
        if _PLACEHOLDER.search(row.text):
            warn(row.place, "the text looks like a placeholder that was never filled in")
        elif row.text and not _LETTER_OR_DIGIT.search(row.text):
            warn(row.place, "the text has no letter or digit")

        if row.audio and isinstance(row.audio.source, Path):
            clip = (row.audio.source, row.audio.start, row.audio.end)
            if self._text_by_clip.setdefault(clip, hash(row.text)) != hash(row.text):
                warn(row.place, "an earlier row has the same audio and another text. Are `start` and `end` missing?")
            if len(self._text_by_clip) > _REMEMBERED_CLIPS:
                self._text_by_clip.popitem(last=False)

    def finish(self) -> None:
        if self._count >= _ROWS_THAT_SHOULD_DIFFER and len(self._first_texts) == 1 and any(self._first_texts):
            warn(
                self._source, "every row has the same text. If that is not what is said, choose another with --columns"
            )


def warn_of_too_much_text(place: str, text: str, seconds: float) -> None:
    """An instruction before the text is not spoken, so it does not count."""
    spoken = text.rpartition(END_OF_PROMPT)[2]
    if len(spoken) > _MOST_CHARACTERS_PER_SECOND * seconds:
        warn(place, "the audio is far too short for the text. Is it cut off, or another row's?")
