"""Replaces, inserts or deletes words in a recording, or continues it in the same voice.

python scripts/edit_speech.py --model outputs/train_ernie_sat/final --input in.wav \
    --text "The red train leaves." --new_text "The blue train leaves." --output out.wav
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import trainyard.quick_imports

import numpy as np
import soundfile
import torch
from torchvision.transforms.functional import to_pil_image

from data_prep.ernie_sat import textgrid
from data_prep.ernie_sat.drawing import draw_mels
from data_prep.speech.audio import Clip
from inference.ernie_sat.editing import Segment, Stretch
from inference.read_files import check_none_is_replaced, files_of_checkpoint, files_of_model
from inference.speech_editing import Edit, Editor
from modeling.ernie_sat.folder import MODEL_FILES, ErnieSatFolder
from training.command_line import option, run_command
from trainyard import UserError
from trainyard.outputs import check_free, writing


@dataclass
class Options:
    model: str = option("", "A final/ folder, a checkpoint, upstream's snapshot, or a hub id", is_path=True)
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
        needed = {
            "--model": self.model,
            "--input": self.input,
            "--text or --textgrid": self.text.strip() or self.textgrid,
            "--new_text": self.new_text.strip(),
        }
        missing = [flag for flag, value in needed.items() if not value]
        if missing:
            raise UserError(f"these are needed, but missing or empty: {', '.join(missing)}")
        if self.vocoder_stats and not self.vocoder:
            raise UserError("--vocoder_stats needs --vocoder")
        self._check_output("--output", self.output, (".wav", ".flac"))
        if self.mel_output is not None:
            self._check_output("--mel_output", self.mel_output, (".npy", ".png"))

    def _check_output(self, flag: str, name: str, suffixes: tuple[str, ...]) -> None:
        if not name.lower().endswith(suffixes):
            raise UserError(f"{flag} must end in {' or '.join(suffixes)}")
        path = Path(name).expanduser()
        check_none_is_replaced([path], {"--input": [self.input], "--vocoder_stats": [self.vocoder_stats]})
        check_free(path, self.overwrite, flag)

    @property
    def edit(self) -> Edit:
        return Edit(self.text, self.new_text, self.textgrid, self.task, self.lexicon, self.duration_scale)


def check_model_stays(options: Options, source: ErnieSatFolder) -> None:
    """A model's statistics are .npy files, as a mel is."""
    if options.mel_output and source.weights_file:
        model_files = files_of_model(source.weights_file, (*MODEL_FILES, "*_stats.npy"))
        model_files += files_of_checkpoint(options.model)
        beside_vocoder = Path(options.vocoder).expanduser().parent.glob("*_stats.npy") if options.vocoder else []
        mel = Path(options.mel_output).expanduser()
        check_none_is_replaced([mel], {"--model": model_files, "--vocoder": beside_vocoder})


def write_audio(path: Path, samples: np.ndarray, sample_rate: int, subtype: str, overwrite: bool) -> None:
    """Writes in the recording's own sample format where that loses nothing, so that the kept samples stay the same."""
    kind = path.suffix[1:].upper()
    is_lossless = subtype.startswith(("PCM", "FLOAT", "DOUBLE"))
    if not is_lossless or not soundfile.check_format(kind, subtype):
        subtype = "FLOAT" if kind == "WAV" else "PCM_24"
    with writing(path, overwrite) as draft, draft.open("wb") as file:
        soundfile.write(file, samples, sample_rate, subtype, format=kind)


def write_mel(path: Path, recorded: torch.Tensor, edited: torch.Tensor, overwrite: bool) -> None:
    with writing(path, overwrite) as draft, draft.open("wb") as file:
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
    edit = options.edit
    editor = Editor.open(options.model, options.vocoder, options.vocoder_stats)
    check_model_stays(options, editor.source)
    edited = editor.apply(edit, Clip(Path(options.input)))
    output = Path(options.output).expanduser()
    write_audio(output, edited.samples, edited.sample_rate, edited.subtype, options.overwrite)
    if options.mel_output:
        write_mel(Path(options.mel_output).expanduser(), edited.recorded_mel, edited.edited_mel, options.overwrite)
    print_new_parts(edited.parts, edited.segments, editor.source.config.features.frames_per_second)
    print(f"Wrote {len(edited.samples) / edited.sample_rate:.2f} seconds to {options.output}")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
