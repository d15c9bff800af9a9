"""Deals the words of a whole recording's transcript out to its clips, by what Whisper heard in each."""

import re
from collections.abc import Sequence
from dataclasses import replace

import jiwer

from data_prep.recordings.pauses import Span
from modeling.whisper import WRITTEN_WITHOUT_SPACES, word_error_rate

_UNSPACED = WRITTEN_WITHOUT_SPACES.pattern
_WORD = re.compile(rf"[\W_]*(?:{_UNSPACED}|(?:(?!{_UNSPACED})[^\s])+)(?:[^\w\s\u201c\u300c(]*)\s*")
_MOST_ERRORS = 0.3


def _words(text: str) -> list[str]:
    """Each with the marks and the space that go with it, so that they join to the text again."""
    return _WORD.findall(text)


def _plain(word: str) -> str:
    return re.sub(r"[\W_]", "", word.casefold()) or "-"


def deal_out(transcript: str, heard: Sequence[Span]) -> list[Span]:
    """The spans with the user's words in place of Whisper's."""
    written = _words(transcript)
    heard_words = [(_plain(word), index) for index, span in enumerate(heard) for word in _words(span.text)]
    if not (written and heard_words):
        return [replace(span, text="") for span in heard]
    plain_texts = (" ".join(map(_plain, written)), " ".join(word for word, _ in heard_words))
    (chunks,) = jiwer.process_words(*plain_texts).alignments

    words_of_span: list[list[str]] = [[] for _ in heard]
    unsure: set[int] = set()
    for chunk in chunks:
        is_unheard = chunk.type == "delete"
        for offset, word in enumerate(written[chunk.ref_start_idx : chunk.ref_end_idx]):
            position = max(0, chunk.hyp_start_idx - 1) if is_unheard else chunk.hyp_start_idx + offset
            words_of_span[heard_words[position][1]].append(word)
        if is_unheard:  # At a cut, nothing says on which side such words belong.
            around = {index for _, index in heard_words[max(0, chunk.hyp_start_idx - 1) : chunk.hyp_start_idx + 1]}
            unsure.update(around if len(around) > 1 else ())

    spans = []
    for index, (span, words) in enumerate(zip(heard, words_of_span, strict=True)):
        text = " ".join("".join(words).split())
        doubts = list(span.doubts)
        if text and (index in unsure or word_error_rate([text], [span.text]) > _MOST_ERRORS):
            doubts.append(f"Whisper heard: {span.text}")
        spans.append(replace(span, text=text, doubts=doubts))
    return spans
