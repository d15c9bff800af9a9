"""WAV, FLAC, Ogg, AIFF and MP3."""

import io
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import soundfile

from data_prep.speech.decoders.interface import BLOCK_SAMPLES, Undecodable
from trainyard.data_rules import is_earlier_run

_SHORTER_THAN_DECLARED = re.compile(r"^ *(?:data|SSND) : ([0-9]+) \(should be ([0-9]+)\)", re.MULTILINE)
_LEAST_MISSING_BYTES = 1024
_UNKNOWN_LENGTH = 2**30  # Programs that write to a pipe declare 2 or 4 GB.
_LONGEST_OGG_PAGE = 2**16


class _SoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after every read, which leaves a gap in an MP3. `seek` still works."""
        return False


def open_sound_file(raw: BinaryIO) -> soundfile.SoundFile:
    # With a descriptor, libsndfile reads without calling back into Python.
    return _SoundFile(raw if isinstance(raw, io.BytesIO) else raw.fileno(), closefd=False)


class Libsndfile:
    def __init__(self, file: soundfile.SoundFile, raw: BinaryIO) -> None:
        self._file = file
        self.sample_rate = file.samplerate
        self.length = file.frames
        self.subtype = file.subtype

        sizes = _SHORTER_THAN_DECLARED.search(file.extra_info)
        if sizes:
            declared = int(sizes[1])
            present = int(sizes[2])
            if _LEAST_MISSING_BYTES <= declared - present < _UNKNOWN_LENGTH:
                raise Undecodable(f"is cut short: {present} of {declared} bytes")
        if file.format == "OGG" and not _ends_with_a_whole_ogg_page(_last_bytes(raw, _LONGEST_OGG_PAGE)):
            raise Undecodable("is cut short: its last Ogg page is incomplete")

    def read(self, first: int, count: int, dtype: str) -> np.ndarray:
        # An MP3 frame needs bits from those before it, which a seek would miss.
        passed_over = first if self.subtype.startswith("MPEG") and not is_earlier_run() else 0
        if first > passed_over:
            self._file.seek(first)
        samples = self._file.read(passed_over + count, dtype=dtype, always_2d=True)[passed_over:]
        # The length of an MP3 without an index is only an estimate.
        least = 0.9 * count if self._file.format == "MP3" else count - self.sample_rate / 50
        if len(samples) < least:
            raise Undecodable(f"is cut short: {len(samples)} of {count} samples")
        return samples

    def blocks(self) -> Iterator[np.ndarray]:
        while len(block := self._file.read(BLOCK_SAMPLES, dtype="float32", always_2d=True)):
            yield block


def size_of(raw: BinaryIO) -> int:
    return len(raw.getvalue()) if isinstance(raw, io.BytesIO) else os.fstat(raw.fileno()).st_size


def bytes_at(raw: BinaryIO, offset: int, count: int) -> bytes:
    """Leaves the file's position alone, since libsndfile reads on from there."""
    if isinstance(raw, io.BytesIO):
        return raw.getvalue()[offset : offset + count]
    return os.pread(raw.fileno(), count, offset)


def _last_bytes(raw: BinaryIO, count: int) -> bytes:
    return bytes_at(raw, max(size_of(raw) - count, 0), count)


def _ends_with_a_whole_ogg_page(tail: bytes) -> bool:
    """RFC 3533 gives a page's fields. The end-of-stream flag is not asked for, since live recorders leave it out."""
    page = tail[tail.rfind(b"OggS\0") :]
    header_size = 27
    if len(page) < header_size:
        return False
    body_start = header_size + page[26]
    body_size = sum(page[header_size:body_start])
    return len(page) >= body_start + body_size
