"""Asterisk's English prompts as a corpus: 25 minutes of one speaker at 16 kHz (Allison Smith, CC BY-SA 3.0).

apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
"""

import gzip
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import soundfile

from training.command_line import option
from trainyard.errors import UserError

SAMPLE_RATE = 16000
_LONGEST_SECONDS = 30
_HELD_OUT_EVERY = 10


@dataclass
class PromptOptions:
    sounds: str = option("/usr/share/asterisk/sounds/en", "The folder of .g722 prompts", is_path=True)
    transcripts: str = option("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz", "Their texts")


@dataclass
class Prompt:
    name: str
    text: str
    samples: np.ndarray
    """16-bit"""

    def write(self, corpus: Path) -> None:
        """As a wav with a .txt beside it."""
        (corpus / self.name).parent.mkdir(parents=True, exist_ok=True)
        (corpus / f"{self.name}.txt").write_text(self.text)
        soundfile.write(corpus / f"{self.name}.wav", self.samples, SAMPLE_RATE)


def read_prompts(sounds: str, transcripts: str) -> list[Prompt]:
    """Tones and noises are described in brackets, and are left out."""
    if not (Path(sounds).is_dir() and Path(transcripts).is_file()):
        raise UserError("install asterisk-core-sounds-en and asterisk-core-sounds-en-g722, or give --sounds")
    with gzip.open(transcripts, "rt", errors="replace") as lines:
        texts = dict(line.strip().split(": ", 1) for line in lines if ": " in line and line[0] != ";")
    files = {name: Path(sounds, f"{name}.g722") for name, text in texts.items() if text[0] not in "[(<"}
    return [Prompt(name, texts[name], _decode(file)) for name, file in files.items() if file.exists()]


def _decode(file: Path) -> np.ndarray:
    with av.open(str(file), format="g722") as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])


def write_splits(options: PromptOptions, folder: Path) -> tuple[Path, Path]:
    """The folders for training and for evaluation. Every tenth prompt of up to 30 seconds is held out."""
    prompts = read_prompts(options.sounds, options.transcripts)
    short = [prompt for prompt in prompts if len(prompt.samples) <= _LONGEST_SECONDS * SAMPLE_RATE]
    for number, prompt in enumerate(short):
        prompt.write(folder / ("train" if number % _HELD_OUT_EVERY else "held_out"))
    return folder / "train", folder / "held_out"
