"""M4A, AAC, WMA, AMR, MP4, WebM, and long MP3s."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from data_prep.speech.decoders.interface import BLOCK_SAMPLES, Undecodable
from trainyard.data_rules import is_earlier_run

# FFmpeg also opens playlists, which name other files and addresses. It gets neither those formats nor any protocol.
_FORMATS = "mov,aac,asf,matroska,amr"
_LEAST_MISSING_SECONDS = 0.25  # Encoders pad a stream, and containers round its length.
_LEAST_SHARE_OF_AN_MP3 = 0.9  # Programs that trim an MP3 may leave its header as it was.
_WARM_UP_SECONDS = 0.5  # After a seek, a codec needs the packets before the first one that is wanted.
_MP3_WARM_UP_SECONDS = 2.5  # A frame may borrow bits from this far back, after a silence at the lowest bit rate.
_REMEMBERED_LENGTHS = 64
_FILES_KEPT_OPEN = 32
_KEPT_FROM_SECOND = 1.0
_CODECS_THAT_FORGET = ("mp3float", "mp2float", "mp2", "aac", "opus", "vorbis")
"""What `FFmpeg.read` gives for these does not depend on what it read before."""

FileKey = tuple[int, ...]
_lengths: dict[FileKey, float] = {}
_kept: dict[FileKey, tuple["FFmpeg", ExitStack]] = {}
os.register_at_fork(after_in_child=_kept.clear)  # Parent and child would share each file's position.


@contextmanager
def open_ffmpeg(raw: BinaryIO, start: float, mp3_length: int | None) -> Iterator["FFmpeg"]:
    """`mp3_length` is what libsndfile has found for an MP3.

    Opening a file and first seeking in it both take longer the longer it is. So it stays open for its next clip.
    """
    import av

    key = None if isinstance(raw, io.BytesIO) else _key_of(raw)
    try:
        if key is not None and start >= _KEPT_FROM_SECOND and not is_earlier_run():
            with _kept_open(Path(raw.name), key, mp3_length) as decoder:
                yield decoder
            return
        raw.seek(0, io.SEEK_END)  # libsndfile has moved the descriptor, and Python's buffer must learn of it.
        raw.seek(0)
        with _container(raw, is_mp3=mp3_length is not None) as container:
            yield FFmpeg(container, key, mp3_length)
    except av.FFmpegError:
        raise Undecodable("is not readable as wav, flac, mp3, ogg, m4a, aac, wma, amr, mp4 or webm") from None


def _key_of(raw: BinaryIO) -> FileKey:
    status = os.fstat(raw.fileno())
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _container(raw: BinaryIO, is_mp3: bool) -> Any:
    import av

    options = {"format_whitelist": "mp3" if is_mp3 else _FORMATS, "protocol_whitelist": "none"}
    return av.open(raw, "r", "mp3" if is_mp3 else None, container_options=options, metadata_errors="ignore")


@contextmanager
def _kept_open(path: Path, key: FileKey, mp3_length: int | None) -> Iterator["FFmpeg"]:
    """A decoder is out of `_kept` while it is used, so that no two threads share it."""
    decoder, opened = _kept.pop(key, (None, ExitStack()))
    with opened:
        if decoder is None:
            raw = opened.enter_context(path.open("rb"))
            container = opened.enter_context(_container(raw, is_mp3=mp3_length is not None))
            decoder = FFmpeg(container, key, mp3_length, is_kept=True)
        yield decoder
        if decoder.codec_name in _CODECS_THAT_FORGET and key not in _kept:
            _kept[key] = (decoder, opened.pop_all())
    for oldest in list(_kept)[:-_FILES_KEPT_OPEN]:
        _, opened = _kept.pop(oldest, (None, ExitStack()))
        opened.close()


class FFmpeg:
    subtype = "COMPRESSED"

    def __init__(self, container: Any, key: FileKey | None, mp3_length: int | None, is_kept: bool = False) -> None:
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise Undecodable("has no sound track")
        self._container = container
        self._stream = container.streams.audio[0]
        self._start = self._stream.start_time or 0
        self._is_mp3 = mp3_length is not None
        self._is_kept = is_kept
        self.codec_name = self._stream.codec_context.name
        self.sample_rate = self._stream.codec_context.sample_rate
        self.length = round(self._remembered_seconds(key) * self.sample_rate)
        if mp3_length is not None:
            self._compare_with_header(mp3_length)

    def _compare_with_header(self, declared: int) -> None:
        has_header = self._start > 0  # It also gives the encoder's delay. Without it, `declared` is a guess.
        if has_header and self.length < _LEAST_SHARE_OF_AN_MP3 * declared:
            raise Undecodable(f"is cut short: {self.length} of {declared} samples")
        if 0 < self.length - declared < _LEAST_MISSING_SECONDS * self.sample_rate and has_header:
            self.length = declared  # The rest is the encoder's padding.

    def _remembered_seconds(self, key: FileKey | None) -> float:
        """A recording is opened several times, but should be measured only once."""
        if key is None:
            return self._measure_seconds()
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
        pieces = list(self._from(first, count))
        missing = count - sum(map(len, pieces))
        if not pieces or missing > _LEAST_MISSING_SECONDS * self.sample_rate:
            raise Undecodable("is cut short")
        # A codec's delay leaves a few samples missing at the end. They are taken as silence.
        return np.pad(np.concatenate(pieces), ((0, missing), (0, 0))).astype(dtype)

    def blocks(self) -> Iterator[np.ndarray]:
        return self._from(0, self.length)

    def _from(self, first: int, count: int) -> Iterator[np.ndarray]:
        """At most `count` samples, in pieces."""
        import av

        to_floats = av.AudioResampler(format="fltp", rate=self.sample_rate)
        waiting = av.AudioFifo()
        stop = first + count
        position = None  # of the first sample that is waiting
        # A new Opus decoder trims its first frame, and a used one does not. That frame only warms it up.
        for frame in itertools.islice(self._frames(first), int(self._is_kept), None):
            if position is None:
                position = round(self._seconds_at(frame.pts or 0) * self.sample_rate)
                if position > first:  # A codec's delay is taken as silence.
                    yield np.zeros((min(position, stop) - first, frame.layout.nb_channels), np.float32)
            try:
                for converted in to_floats.resample(frame):
                    converted.pts = None  # The queue would insist on exact times.
                    waiting.write(converted)
            except ValueError:
                raise Undecodable("changes its sample rate or channels midway. Convert it to WAV or FLAC") from None
            if position + waiting.samples >= stop:
                break
            if waiting.samples >= BLOCK_SAMPLES:
                block = _take_all(waiting)
                yield block[max(first - position, 0) :]
                position += len(block)
        if position is not None and waiting.samples:
            yield _take_all(waiting)[max(first - position, 0) : max(stop - position, 0)]

    def _frames(self, first: int) -> Iterator[Any]:
        import av

        codec = self._stream.codec_context
        if self._is_kept and self.codec_name == "aac":  # A seek does not reset the noise that AAC makes up.
            codec = av.CodecContext.create("aac", "r")
            codec.extradata = self._stream.codec_context.extradata
        for packet in self._packets(first):
            try:
                yield from codec.decode(packet)
            except av.InvalidDataError:
                if not self._is_mp3:
                    raise
                yield from self._silence_for(packet)  # A tag between two joined files spoils the frame after it.

    def _packets(self, first: int) -> Iterable[Any]:
        warm_up = _MP3_WARM_UP_SECONDS if self._is_mp3 else _WARM_UP_SECONDS
        target = self._start + int((first / self.sample_rate - warm_up) / self._stream.time_base)
        is_bare_stream = self._container.format.name in ("mp3", "aac", "amr")  # These refuse a time before 0.
        self._container.seek(max(target, 0) if is_bare_stream else target, stream=self._stream)
        packets = self._container.demux(self._stream)
        if not self._is_kept:
            return packets
        # Where a seek lands depends on what was read before. Where the decoding starts must not.
        return (packet for packet in packets if packet.pts is None or packet.pts >= target)

    def _silence_for(self, packet: Any) -> Iterator[Any]:
        import av

        layout = self._stream.codec_context.layout
        samples = round((packet.duration or 0) * self._stream.time_base * self.sample_rate)
        if samples:
            frame = av.AudioFrame.from_ndarray(np.zeros((layout.nb_channels, samples), np.float32), "fltp", layout.name)
            frame.sample_rate = self.sample_rate
            frame.pts = packet.pts
            yield frame


def _take_all(queue: Any) -> np.ndarray:
    """[samples, channels] from a queue that is not empty."""
    return queue.read().to_ndarray().T
