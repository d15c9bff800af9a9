"""The two audio decoders behind one interface: libsndfile, and FFmpeg for the formats that libsndfile lacks.

Both take a half-copied file for a shorter recording, whose transcript would then hold words that are never said. So
each format's own sign of a missing end is checked here.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol

import numpy as np
import soundfile

_UNRECOGNISED_FORMAT = 1  # This is libsndfile's error code.
_SHORTER_THAN_DECLARED = re.compile(r"^ *(?:data|SSND) : ([0-9]+) \(should be ([0-9]+)\)", re.MULTILINE)
_LEAST_MISSING_BYTES = 1024
_UNKNOWN_LENGTH = 2**30  # Programs that write to a pipe declare 2 or 4 GB.
_LONGEST_OGG_PAGE = 2**16

# FFmpeg also opens playlists, which name other files and addresses. It gets neither those formats nor any protocol.
_FFMPEG_OPTIONS = {"format_whitelist": "mov,aac,asf,matroska,amr", "protocol_whitelist": "none"}
_LEAST_MISSING_SECONDS = 0.25  # Encoders pad a stream, and containers round its length.
_WARM_UP_SECONDS = 0.5  # After a seek, a codec needs the packets before the first one that is wanted.
_REMEMBERED_LENGTHS = 64
_lengths: dict[tuple[int, ...], float] = {}


class Undecodable(Exception):
    """The message continues a sentence that begins with the file's name."""


class Decoder(Protocol):
    sample_rate: int
    length: int
    """Samples in each channel."""
    subtype: str
    """The samples' format, by libsndfile's name."""

    def read(self, first: int, count: int, dtype: str) -> np.ndarray:
        """[count, channels], from sample `first` on."""


@contextmanager
def open_decoder(raw: BinaryIO) -> Iterator[Decoder]:
    """The content decides which decoder reads a file, whatever its name says."""
    try:
        # With a descriptor, libsndfile reads without calling back into Python.
        with soundfile.SoundFile(raw if isinstance(raw, io.BytesIO) else raw.fileno(), closefd=False) as file:
            yield _Libsndfile(file, raw)
        return
    except soundfile.LibsndfileError as error:
        if error.code != _UNRECOGNISED_FORMAT:
            raise Undecodable(f"is not readable as audio, or is cut short: {error.error_string}") from None

    import av

    try:
        raw.seek(0, io.SEEK_END)  # libsndfile has moved the descriptor, and Python's buffer must learn of it.
        raw.seek(0)
        with av.open(raw, "r", container_options=_FFMPEG_OPTIONS, metadata_errors="ignore") as container:
            yield _FFmpeg(container, raw)
    except av.FFmpegError:
        raise Undecodable("is not readable as wav, flac, mp3, ogg, m4a, aac, wma, amr, mp4 or webm") from None


class _Libsndfile:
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
        if first:
            self._file.seek(first)
        samples = self._file.read(count, dtype=dtype, always_2d=True)
        # The length of an MP3 without an index is only an estimate.
        least = 0.9 * count if self._file.format == "MP3" else count - self.sample_rate / 50
        if len(samples) < least:
            raise Undecodable(f"is cut short: {len(samples)} of {count} samples")
        return samples


def _last_bytes(raw: BinaryIO, count: int) -> bytes:
    """Leaves the file's position alone, since libsndfile reads on from there."""
    if isinstance(raw, io.BytesIO):
        return raw.getvalue()[-count:]
    size = os.fstat(raw.fileno()).st_size
    return os.pread(raw.fileno(), count, max(size - count, 0))


def _ends_with_a_whole_ogg_page(tail: bytes) -> bool:
    """RFC 3533 gives a page's fields. The end-of-stream flag is not asked for, since live recorders leave it out."""
    page = tail[tail.rfind(b"OggS\0") :]
    header_size = 27
    if len(page) < header_size:
        return False
    body_start = header_size + page[26]
    body_size = sum(page[header_size:body_start])
    return len(page) >= body_start + body_size


class _FFmpeg:
    subtype = "COMPRESSED"

    def __init__(self, container: Any, raw: BinaryIO) -> None:
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise Undecodable("has no sound track")
        self._container = container
        self._stream = container.streams.audio[0]
        self._start = self._stream.start_time or 0
        self.sample_rate = self._stream.codec_context.sample_rate
        self.length = round(self._remembered_seconds(raw) * self.sample_rate)

    def _remembered_seconds(self, raw: BinaryIO) -> float:
        """A long recording is opened once for each of its clips, but should be measured only once."""
        if isinstance(raw, io.BytesIO):
            return self._measure_seconds()
        status = os.fstat(raw.fileno())
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        seconds = _lengths.get(key)
        if seconds is None:
            seconds = self._measure_seconds()
            if len(_lengths) >= _REMEMBERED_LENGTHS:
                _lengths.clear()
            _lengths[key] = seconds
        return seconds

    def _measure_seconds(self) -> float:
        """Goes through the packets, since a browser's WebM declares no length and a raw AAC's is an estimate."""
        end = self._start
        for packet in self._container.demux(self._stream):
            if packet.pts is not None:
                end = max(end, packet.pts + (packet.duration or 0))
        seconds = self._seconds_at(end)

        declared = 0.0
        if "mp4" in self._container.format.name and self._stream.duration:
            declared = float(self._stream.duration * self._stream.time_base)
        elif "webm" in self._container.format.name and len(self._container.streams) == 1:
            declared = (self._container.duration or 0) / 1e6 - float(self._start * self._stream.time_base)
        if declared - seconds > _LEAST_MISSING_SECONDS:
            raise Undecodable(f"is cut short: {seconds:.2f} of {declared:.2f} s")
        return seconds

    def _seconds_at(self, timestamp: int) -> float:
        return float((timestamp - self._start) * self._stream.time_base)

    def read(self, first: int, count: int, dtype: str) -> np.ndarray:
        import av

        warm_up = first / self.sample_rate - _WARM_UP_SECONDS
        self._container.seek(self._start + int(warm_up / self._stream.time_base), stream=self._stream)
        to_floats = av.AudioResampler(format="fltp", rate=self.sample_rate)
        pieces = []
        pieces_start = None
        decoded = 0
        for frame in self._container.decode(self._stream):
            if pieces_start is None:
                pieces_start = round(self._seconds_at(frame.pts or 0) * self.sample_rate)
            for converted in to_floats.resample(frame):
                pieces.append(converted.to_ndarray().T)
                decoded += converted.samples
            if pieces_start + decoded >= first + count:
                break
        if pieces_start is None or first + count - (pieces_start + decoded) > _LEAST_MISSING_SECONDS * self.sample_rate:
            raise Undecodable("is cut short")

        # A codec's delay leaves a few samples missing at either end. They are taken as silence.
        missing_before = max(pieces_start - first, 0)
        missing_after = max(first + count - (pieces_start + decoded), 0)
        samples = np.pad(np.concatenate(pieces), ((missing_before, missing_after), (0, 0)))
        skipped = max(first - pieces_start, 0)
        return samples[skipped : skipped + count].astype(dtype)
