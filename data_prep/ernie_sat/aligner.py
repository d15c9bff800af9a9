"""Aligns English transcripts with their audio by pocketsphinx, which is an extra."""

import re
import threading
from collections.abc import Sequence
from typing import Any

import torch

from data_prep.ernie_sat.alignment import Alignment, Interval
from data_prep.ernie_sat.lexicon import PAUSE, Lexicon, english_dictionary
from data_prep.rows import BadRow
from data_prep.speech.audio import Clip
from trainyard.errors import UserError

_SAMPLE_RATE, _FRAMES_PER_SECOND = 16000, 100
_SHORTEST_MISSING_WORD = 0.3  # seconds
_BEAMS = {"beam": 1e-80, "wbeam": 1e-60, "pbeam": 1e-80}  # the defaults lose a right transcript now and then
_POOR_SCORE = -45  # per frame. Right transcripts mostly score above -35; the ranges overlap, so it is only a doubt
_MISMATCH = "the transcript does not match the audio"


class Aligner:
    def __init__(self, lexicon_files: Sequence[str] = (), lexicon_class: type[Lexicon] = Lexicon) -> None:
        if english_dictionary() is None:
            raise UserError(
                "plain transcripts need pocketsphinx (the `align` extra): pip install pocketsphinx. Or give TextGrids"
            )
        self.lexicon = lexicon_class.with_english(lexicon_files)
        self._own_words = Lexicon(lexicon_files).entries
        self._per_thread = threading.local()

    def _decoder(self) -> Any:
        if not hasattr(self._per_thread, "decoder"):
            from pocketsphinx import Decoder

            self._per_thread.decoder = Decoder(
                lm=None, samprate=_SAMPLE_RATE, bestpath=False, loglevel="FATAL", **_BEAMS
            )
        return self._per_thread.decoder

    def _entry_for(self, word: str, decoder: Any) -> str:
        """New words, and the user's, are added under names of their own, so that they win over the dictionary's."""
        if word not in self._own_words and decoder.lookup_word(word) is not None:
            return word
        name = f"own_{word.encode().hex()}"
        if decoder.lookup_word(name) is None:
            try:
                decoder.add_word(name, " ".join(re.sub("[012]$", "", phone) for phone in self.lexicon.entries[word]))
            except RuntimeError:
                raise BadRow(
                    f"the aligner needs ARPAbet phones for {word}; for other languages give TextGrids"
                ) from None
        return name

    def align(self, clip: Clip, text: str) -> Alignment:
        words = [word for word in self.lexicon.words(text) if word != PAUSE]
        if not words:
            raise BadRow("the transcript has no words")
        self.lexicon.check(words)
        samples, decoder = clip.read(_SAMPLE_RATE), self._decoder()
        audio = (samples / samples.abs().max().clamp_min(1) * 32767).short().numpy().tobytes()

        def decode() -> None:
            decoder.reinit_feat()  # or the noise of earlier clips would be remembered
            decoder.start_utt()
            decoder.process_raw(audio, full_utt=True)
            decoder.end_utt()

        entries = [self._entry_for(word, decoder) for word in words]
        try:
            decoder.set_align_text(" ".join(entries))
            decode()
            decoder.set_alignment()  # a second pass finds the phones
            decode()
        except RuntimeError:
            del self._per_thread.decoder  # it may be left inside an utterance
            raise BadRow(_MISMATCH) from None
        alignment = _collect(decoder.get_alignment(), words)
        _check_pauses(alignment, samples)
        return alignment


def _collect(found: Any, words: list[str]) -> Alignment:
    def interval(label: str, entry: Any) -> Interval:
        return Interval(label, entry.start / _FRAMES_PER_SECOND, (entry.start + entry.duration) / _FRAMES_PER_SECOND)

    alignment, waiting, surplus = Alignment([]), words[::-1], 0
    for word in found:
        if word.name.startswith(("<", "[")):  # silence or noise
            alignment.phones.append(interval("", word))
        else:
            surplus += word.score - _POOR_SCORE * word.duration
            alignment.words.append(interval(waiting.pop(), word))
            alignment.phones += [interval(phone.name, phone) for phone in word]
    if waiting:
        raise BadRow(f"{_MISMATCH}: it was not heard from {waiting[-1]!r} on")
    alignment.is_doubtful = surplus < 0
    return alignment


def _check_pauses(alignment: Alignment, samples: torch.Tensor) -> None:
    """The aligner explains speech that the transcript lacks as a pause."""

    def power(intervals: list[Interval]) -> torch.Tensor:
        parts = [samples[int(each.start * _SAMPLE_RATE) : int(each.end * _SAMPLE_RATE)] for each in intervals]
        return torch.cat(parts).square().mean()

    spoken = power(alignment.words)
    for pause in alignment.phones:
        if not pause.label and pause.end - pause.start >= _SHORTEST_MISSING_WORD and power([pause]) > spoken / 4:
            raise BadRow(f"{_MISMATCH}: it has no words for the sound from {pause.start:.2f} to {pause.end:.2f} s")
