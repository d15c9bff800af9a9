"""Replaces, inserts or deletes words in a recording, or continues it in the same voice.

python scripts/edit_speech.py --model outputs/train_ernie_sat/final --input in.wav \
    --text "The red train leaves." --new_text "The blue train leaves." --output out.wav
"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile
import torch
from torchvision.transforms.functional import to_pil_image

from data_prep.ernie_sat import textgrid
from data_prep.ernie_sat.aligner import Aligner
from data_prep.ernie_sat.alignment import DOUBTFUL
from data_prep.ernie_sat.edit_plan import Planner, Spoken
from data_prep.ernie_sat.english import EnglishLexicon
from data_prep.ernie_sat.lexicon import Lexicon
from data_prep.rows import BadRow, blaming
from data_prep.speech.audio import Clip
from modeling.devices import best_device
from modeling.ernie_sat.editing import Segment, Splicer, Stretch, Vocoder, fill, stretches
from modeling.ernie_sat.folder import ModelFolder
from modeling.ernie_sat.pictures import draw_mels
from modeling.ernie_sat.vocoder import UserVocoder
from modeling.hift.vocoding import vocode
from training.command_line import option, run_command
from trainyard.errors import UserError
from trainyard.outputs import check_free, writing
from trainyard.text_files import is_unicode

MAX_SECONDS = 600
GRIFFIN_LIM = "griffin_lim"
MAX_TEXT_CHARACTERS = 20_000


@dataclass
class Options:
    model: str = option("", "A final/ folder, upstream's snapshot, or a hub id", is_path=True)
    input: str = option("", "The recording", is_path=True)
    text: str = option("", "Its words, in English")
    textgrid: str | None = option(None, "Its alignment, in any language, instead of --text", is_path=True)
    new_text: str = option(
        "", "All the words of the result, with *stars* around any to say again; to continue, only the new words"
    )
    task: Literal["edit", "continue"] = option("edit", "continue writes only the new speech, in the recording's voice")
    lexicon: list[str] = option([], "Files of `word phone phone ...`, which win over the English one", is_path=True)
    duration_scale: float = option(1.0, "Above 1, new words are slower", at_least=0.1, at_most=10)
    vocoder: str | None = option(
        None, "An .onnx file, file.py:function or griffin_lim (default: the model's own, else Griffin-Lim)"
    )
    vocoder_stats: str | None = option(None, "The vocoder's feats_stats.npy (default: the one beside it)", is_path=True)
    output: str = option("edited.wav", "The .wav or .flac to write")
    mel_output: str | None = option(None, "Also write the log-mel as .npy, or draw it below the recording's as .png")
    overwrite: bool = option(False, "Replace outputs that exist")

    def __post_init__(self) -> None:
        if not self.textgrid and self.text.lower().endswith(textgrid.SUFFIX):
            self.textgrid = self.text
            self.text = ""
        has_words = self.text.strip() or self.textgrid
        if not (self.model and self.input and self.new_text.strip() and has_words):
            raise UserError("--model, --input, --new_text, and --text or --textgrid are needed")
        for text in (self.text, self.new_text):
            if len(text) > MAX_TEXT_CHARACTERS or not is_unicode(text):
                raise UserError(f"--text and --new_text must be UTF-8, and at most {MAX_TEXT_CHARACTERS:,} characters")
        if self.vocoder_stats and not self.vocoder:
            raise UserError("--vocoder_stats needs --vocoder")
        self._check_output("--output", self.output, (".wav", ".flac"))
        if self.mel_output is not None:
            self._check_output("--mel_output", self.mel_output, (".npy", ".png"))

    def _check_output(self, flag: str, name: str, suffixes: tuple[str, ...]) -> None:
        if not name.lower().endswith(suffixes):
            raise UserError(f"{flag} must end in {' or '.join(suffixes)}")
        check_free(Path(name).expanduser(), self.overwrite, flag)


def plan(options: Options, source: ModelFolder, clip: Clip, frames: int) -> list[Segment]:
    """The phones of the result. Each is either kept from the recording, or new with a predicted duration."""
    if options.textgrid:
        lexicon: Lexicon = EnglishLexicon.with_english(options.lexicon)
        alignment = textgrid.read_textgrid(Path(options.textgrid))
    else:
        aligner = Aligner(options.lexicon, EnglishLexicon)
        lexicon = aligner.lexicon
        with blaming("--text"):
            alignment = aligner.align(clip, options.text)
    if alignment.is_doubtful:
        print(f"warning: {DOUBTFUL}", file=sys.stderr)

    with blaming(options.textgrid or "--text"):
        spoken = Spoken.of(alignment, frames, source)
        planner = Planner(spoken, source, lexicon, options.duration_scale)
    inner_phones = {segment.phone for segment in spoken.segments[1:-1]}  # The outer ones are mostly silence.
    unknown = sorted(inner_phones.difference(source.phones))
    if unknown:
        print(f"warning: the model does not know these phones of the recording: {' '.join(unknown)}", file=sys.stderr)

    # The speaker's own pronunciations win over the dictionary, and the user's lexicon wins over both.
    lexicon.entries.update(spoken.pronunciations())
    lexicon.entries.update(Lexicon(options.lexicon).entries)
    with blaming("--new_text"):
        if options.task == "continue":
            return planner.continuation(options.new_text)
        return planner.edit(options.new_text)


def choose_vocoder(options: Options, source: ModelFolder) -> Vocoder:
    features = source.config.features
    if options.vocoder == GRIFFIN_LIM:
        return features.griffin_lim
    if options.vocoder:
        return UserVocoder(options.vocoder, options.vocoder_stats, features)
    own = source.load_vocoder()
    return partial(vocode, own.to(best_device()).eval()) if own else features.griffin_lim


def write_audio(path: Path, samples: np.ndarray, sample_rate: int, subtype: str) -> None:
    """Writes in the recording's own sample format where that loses nothing, so that the kept samples stay the same."""
    kind = path.suffix[1:].upper()
    is_lossless = subtype.startswith(("PCM", "FLOAT", "DOUBLE"))
    if not is_lossless or not soundfile.check_format(kind, subtype):
        subtype = "FLOAT" if kind == "WAV" else "PCM_24"
    with writing(path) as draft, draft.open("wb") as file:
        soundfile.write(file, samples, sample_rate, subtype, format=kind)


def write_mel(path: Path, recorded: torch.Tensor, edited: torch.Tensor) -> None:
    with writing(path) as draft, draft.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, edited.numpy())
        else:
            to_pil_image(draw_mels([recorded, edited], zoom=3)).save(file, "PNG")


def print_new_parts(parts: list[Stretch], segments: list[Segment], frames_per_second: float) -> None:
    first_frame = parts[0].frames.start
    for part in parts:
        if part.source is None:
            start = (part.frames.start - first_frame) / frames_per_second
            end = (part.frames.stop - first_frame) / frames_per_second
            phones = " ".join(segment.phone for segment in segments[part.phones])
            print(f"New from {start:.2f} to {end:.2f} s: {phones}")


def main(options: Options) -> None:
    source = ModelFolder.open(options.model)
    if source.statistics.mel is None:
        raise UserError("--model needs the speech_stats.npy of its training data beside it")
    features = source.config.features
    vocoder = choose_vocoder(options, source)

    clip = Clip(Path(options.input))
    with blaming("--input"):
        if clip.probe().seconds > MAX_SECONDS:
            raise BadRow(f"it is longer than {MAX_SECONDS} seconds. Cut out the part to edit")
        recorded_mel = features.log_mel(clip.read(features.sample_rate))  # [frames, bins]
        samples, sample_rate, subtype = clip.read_as_stored()
    segments = plan(options, source, clip, len(recorded_mel))

    model = source.build_model().to(best_device()).eval()
    edited_mel = fill(model, source, segments, recorded_mel)
    parts = stretches(segments)
    if options.task == "continue":
        parts = parts[-1:]  # The recording only lends its voice, and is not written.
    result = Splicer(samples, sample_rate, features, vocoder).render(parts, edited_mel)

    write_audio(Path(options.output).expanduser(), result, sample_rate, subtype)
    if options.mel_output:
        write_mel(Path(options.mel_output).expanduser(), recorded_mel, edited_mel[parts[0].frames.start :])
    print_new_parts(parts, segments, features.frames_per_second)
    print(f"Wrote {len(result) / sample_rate:.2f} seconds to {options.output}")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
