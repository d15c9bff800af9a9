"""Reads wav, flac, mp3 and ogg, at any rate and with any number of channels."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr
import torch

from data_prep.rows import BadRow

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")
UNREADABLE_SUFFIXES = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr")
_SEGMENT_SLACK_SECONDS = 0.5  # segment times are rounded, and Kaldi allows this much
# libsndfile takes a half-copied wav for a shorter one, and only notes the difference.
_CUT_SHORT = re.compile(r"^data : ([0-9]+) \(should be ([0-9]+)\)", re.MULTILINE)
_LEAST_MISSING_BYTES = 1024
_UNKNOWN_LENGTH = 2**30  # programs that write to a pipe declare 2 or 4 GB


class Header(NamedTuple):
    seconds: float
    sample_rate: int
    sketch: object
    """Tells recordings apart, from a few of their bytes."""


@dataclass(frozen=True)
class Clip:
    source: Path | bytes
    start: float = 0.0
    end: float | None = None

    def probe(self) -> Header:
        """Decodes nothing."""
        with self._open() as (file, frames, raw):
            declared = _CUT_SHORT.search(file.extra_info)
            if declared and _LEAST_MISSING_BYTES <= int(declared[1]) - int(declared[2]) < _UNKNOWN_LENGTH:
                raise BadRow(f"{self._name} is cut short: {declared[2]} of {declared[1]} bytes")
            raw.seek(raw.seek(0, io.SEEK_END) // 2)
            return Header(frames / file.samplerate, file.samplerate, (zlib.crc32(raw.read(4096)), frames, self.start))

    def read(self, sample_rate: int) -> torch.Tensor:
        """Mono samples at `sample_rate`."""
        with self._open() as (file, frames, _):
            samples = file.read(frames, dtype="float32", always_2d=True).mean(axis=1)
            own_rate = file.samplerate
        if len(samples) < 0.9 * frames:
            raise BadRow(f"{self._name} is cut short: {len(samples)} of {frames} samples")
        if not np.isfinite(samples).all():
            raise BadRow(f"{self._name} holds NaN or Inf")
        if own_rate != sample_rate:
            samples = soxr.resample(samples, own_rate, sample_rate)
        return torch.from_numpy(samples if len(samples) else np.zeros(1, np.float32))

    def read_as_stored(self) -> tuple[np.ndarray, int, str]:
        """[samples, channels] without loss, their rate, and libsndfile's name for their format."""
        with self._open() as (file, frames, _):
            return file.read(frames, dtype="float64", always_2d=True), file.samplerate, file.subtype

    @property
    def _name(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else "the embedded audio"

    @contextmanager
    def _open(self) -> Iterator[tuple[soundfile.SoundFile, int, BinaryIO]]:
        try:
            # Opened here, since libsndfile has one vague message for every reason why a file will not open.
            raw = self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(self.source)
            with raw, soundfile.SoundFile(_descriptor_or_self(raw), closefd=False) as file:
                first = round(self.start * file.samplerate)
                last = file.frames if self.end is None else round(self.end * file.samplerate)
                if file.frames == 0:
                    raise BadRow(f"{self._name} has no samples")
                if first >= file.frames or last > file.frames + _SEGMENT_SLACK_SECONDS * file.samplerate:
                    raise BadRow(f"the segment runs past the {file.frames / file.samplerate:.2f} s of {self._name}")
                if first:
                    file.seek(first)
                yield file, min(last, file.frames) - first, raw
        except soundfile.LibsndfileError as error:
            raise BadRow(f"{self._name} is not readable as wav, flac, mp3 or ogg: {error.error_string}") from None
        except OSError as error:
            raise BadRow(f"{self._name}: {error.strerror}") from None


def _descriptor_or_self(raw: BinaryIO) -> int | io.BytesIO:
    """With a descriptor, libsndfile reads without calling back into Python."""
    return raw if isinstance(raw, io.BytesIO) else raw.fileno()


def write_wav(path: Path, samples: torch.Tensor, sample_rate: int) -> None:
    with path.open("wb") as file:
        soundfile.write(file, samples.numpy(), sample_rate, format="WAV", subtype="PCM_16")
