"""Changes the words of a recording, or continues it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from data_prep.ernie_sat import textgrid
from data_prep.ernie_sat.aligner import Aligner
from data_prep.ernie_sat.alignment import DOUBTFUL
from data_prep.ernie_sat.english import EnglishLexicon
from data_prep.ernie_sat.lexicon import Lexicon
from data_prep.rows import BadRow, blaming
from data_prep.speech.audio import Clip
from exporting.on_demand import as_model
from inference.ernie_sat.edit_plan import Planner, Spoken
from inference.ernie_sat.editing import Segment, Splicer, Stretch, Vocoder, fill, stretches
from inference.ernie_sat.vocoder import UserVocoder
from inference.inputs import as_clip, check_range
from inference.threads import Calls
from inference.vocoding import vocode
from modeling.devices import best_device
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.model import ErnieSat
from trainyard import api
from trainyard.errors import UserError
from trainyard.text_files import is_unicode

MAX_SECONDS = 600
MAX_TEXT_CHARACTERS = 20_000
GRIFFIN_LIM = "griffin_lim"


@dataclass
class Edit:
    """The fields are the options of edit_speech.py."""

    text: str
    new_text: str
    textgrid: str | None
    task: Literal["edit", "continue"]
    lexicon: list[str]
    duration_scale: float

    def __post_init__(self) -> None:
        if not (self.new_text.strip() and (self.text.strip() or self.textgrid)):
            raise UserError("--new_text, and --text or --textgrid are needed")
        for text in (self.text, self.new_text):
            if len(text) > MAX_TEXT_CHARACTERS or not is_unicode(text):
                raise UserError(f"--text and --new_text must be UTF-8, and at most {MAX_TEXT_CHARACTERS:,} characters")
        if self.task not in ("edit", "continue"):
            raise UserError(f"the task is edit or continue, not {self.task}")
        check_range("duration_scale", self.duration_scale, 0.1, 10)


@dataclass
class Edited:
    samples: np.ndarray
    """[samples, channels]"""
    sample_rate: int
    subtype: str
    """libsndfile's name for the recording's sample format."""
    recorded_mel: torch.Tensor
    edited_mel: torch.Tensor
    """Both mels are [frames, bins]."""
    segments: list[Segment]
    parts: list[Stretch]


class Editor(api.SpeechEditor):
    def __init__(self, source: ErnieSatFolder, vocoder: str | None = None, vocoder_stats: str | None = None) -> None:
        if source.statistics.mel is None:
            raise UserError("--model needs the speech_stats.npy of its training data beside it")
        self.source = source
        self._vocoder = _choose_vocoder(source, vocoder, vocoder_stats)
        self._calls = Calls()

    @classmethod
    def open(cls, name: str, vocoder: str | None = None, vocoder_stats: str | None = None) -> "Editor":
        return cls(ErnieSatFolder.open(as_model(name)), vocoder, vocoder_stats)

    def loaded(self) -> "Editor":
        _ = self._model
        return self

    @cached_property
    def _model(self) -> ErnieSat:
        return self.source.build_model().to(best_device()).eval()

    def __call__(
        self,
        audio: api.AudioInput,
        text: str = "",
        new_text: str = "",
        *,
        textgrid: api.FilePath | None = None,
        task: Literal["edit", "continue"] = "edit",
        lexicon: Sequence[api.FilePath] = (),
        duration_scale: float = 1.0,
    ) -> api.Speech:
        grid = os.fspath(textgrid) if textgrid else None
        edit = Edit(text, new_text, grid, task, [os.fspath(file) for file in lexicon], duration_scale)
        with self._calls.turn():
            edited = self.apply(edit, as_clip(audio))
        samples = edited.samples.astype(np.float32)
        return api.Speech(samples[:, 0] if samples.shape[1] == 1 else samples, edited.sample_rate)

    def apply(self, edit: Edit, clip: Clip) -> Edited:
        features = self.source.config.features
        with blaming("--input"):
            if clip.probe().seconds > MAX_SECONDS:
                raise BadRow(f"it is longer than {MAX_SECONDS} seconds. Cut out the part to edit")
            recorded_mel = features.log_mel(clip.read(features.sample_rate))
            samples, sample_rate, subtype = clip.read_as_stored()
        segments = plan_edit(edit, self.source, clip, len(recorded_mel))

        edited_mel = fill(self._model, self.source, segments, recorded_mel)
        parts = stretches(segments)
        if edit.task == "continue":
            parts = parts[-1:]  # The recording only lends its voice, and is not part of the result.
        result = Splicer(samples, sample_rate, features, self._vocoder).render(parts, edited_mel)
        return Edited(result, sample_rate, subtype, recorded_mel, edited_mel[parts[0].frames.start :], segments, parts)


def plan_edit(edit: Edit, source: ErnieSatFolder, clip: Clip, frames: int) -> list[Segment]:
    """The phones of the result. Each is either kept from the recording, or new with a predicted duration."""
    if edit.textgrid:
        lexicon: Lexicon = EnglishLexicon.with_english(edit.lexicon)
        alignment = textgrid.read_textgrid(Path(edit.textgrid))
    else:
        aligner = Aligner(edit.lexicon, EnglishLexicon)
        lexicon = aligner.lexicon
        with blaming("--text"):
            alignment = aligner.align(clip, edit.text)
    if alignment.is_doubtful:
        print(f"warning: {DOUBTFUL}", file=sys.stderr)

    with blaming(edit.textgrid or "--text"):
        spoken = Spoken.of(alignment, frames, source)
        planner = Planner(spoken, source, lexicon, edit.duration_scale)
    inner_phones = {segment.phone for segment in spoken.segments[1:-1]}  # The outer ones are mostly silence.
    unknown = sorted(inner_phones.difference(source.phones))
    if unknown:
        print(f"warning: the model does not know these phones of the recording: {' '.join(unknown)}", file=sys.stderr)

    # The speaker's own pronunciations win over the dictionary, and the user's lexicon wins over both.
    lexicon.entries.update(spoken.pronunciations())
    lexicon.entries.update(Lexicon(edit.lexicon).entries)
    with blaming("--new_text"):
        if edit.task == "continue":
            return planner.continuation(edit.new_text)
        return planner.edit(edit.new_text)


def _choose_vocoder(source: ErnieSatFolder, name: str | None, statistics: str | None) -> Vocoder:
    features = source.config.features
    if name == GRIFFIN_LIM:
        return features.griffin_lim
    if name:
        return UserVocoder(name, statistics, features)
    own = source.load_vocoder()
    return partial(vocode, own.to(best_device()).eval()) if own else features.griffin_lim
