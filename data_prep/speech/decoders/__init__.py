"""The two audio decoders behind one interface: libsndfile, and FFmpeg for what libsndfile cannot do.

Both take a half-copied file for a shorter recording, whose transcript would then hold words that are never said. So
each checks the formats' own signs of a missing end.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import soundfile

from data_prep.speech.decoders.ffmpeg import open_ffmpeg
from data_prep.speech.decoders.interface import Decoder, Undecodable
from data_prep.speech.decoders.libsndfile import Libsndfile, bytes_at, open_sound_file, size_of
from trainyard.data_rules import is_earlier_run

__all__ = ["Decoder", "Undecodable", "open_decoder", "open_in_order"]

_UNRECOGNISED_FORMAT = 1  # This is libsndfile's error code.
_LONG_MP3_SECONDS = 30
_MOST_MP3_BYTES_PER_SECOND = 40_000
_MP3_PADDING_SECONDS = 0.25


@contextmanager
def open_decoder(raw: BinaryIO, start: float = 0.0) -> Iterator[Decoder]:
    """For one `read`, from `start` seconds on. The content decides on the decoder, whatever the file's name says."""
    mp3_length = None
    with _sound_file(raw) as file:
        # In an MP3, libsndfile seeks from the start and loses the first sounds. Kept open, it does not repeat its
        # last digits. So it reads only short ones, and those whole.
        if file is not None and _may_be_long_mp3(file, raw) and not is_earlier_run():
            mp3_length = file.frames
        elif file is not None:
            yield Libsndfile(file, raw)
            return
    with open_ffmpeg(raw, start, mp3_length) as decoder:
        yield decoder


@contextmanager
def open_in_order(raw: BinaryIO, seconds: float) -> Iterator[Decoder]:
    """For `blocks`, of a recording that lasts `seconds`. libsndfile is three times as fast on an MP3 as FFmpeg is."""
    mp3_length = None
    with _sound_file(raw) as file:
        # It stops at the length that it has guessed, which is too soon in joined MP3s and in some without an index.
        stops_early = file is not None and file.frames / file.samplerate < seconds - _MP3_PADDING_SECONDS
        if file is not None and _may_be_long_mp3(file, raw) and stops_early:
            mp3_length = file.frames
        elif file is not None:
            yield Libsndfile(file, raw)
            return
    with open_ffmpeg(raw, 0.0, mp3_length) as decoder:
        yield decoder


def _may_be_long_mp3(file: soundfile.SoundFile, raw: BinaryIO) -> bool:
    """Without a header, the length is a guess from the first frame. Joined files have the header of the first one."""
    if file.format != "MP3":
        return False
    seconds = file.frames / file.samplerate
    is_joined = size_of(raw) > _MOST_MP3_BYTES_PER_SECOND * (seconds + 1)
    return bool(seconds > _LONG_MP3_SECONDS or is_joined or not _has_mp3_header(raw))


def _has_mp3_header(raw: BinaryIO) -> bool:
    """It stands in the first frame, after an ID3v2 tag, whose size has seven bits in each of four bytes."""
    tag = bytes_at(raw, 0, 10)
    tag_size = 0
    if tag.startswith(b"ID3"):
        tag_size = len(tag) + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    first_frame = bytes_at(raw, tag_size, 64)
    return b"Xing" in first_frame or b"Info" in first_frame


@contextmanager
def _sound_file(raw: BinaryIO) -> Iterator[soundfile.SoundFile | None]:
    """None for a format that libsndfile lacks."""
    file = None
    try:
        try:
            file = open_sound_file(raw)
        except soundfile.LibsndfileError as error:
            if error.code != _UNRECOGNISED_FORMAT:
                raise
        yield file
    except soundfile.LibsndfileError as error:
        raise Undecodable(f"is not readable as audio, or is cut short: {error.error_string}") from None
    finally:
        if file is not None:
            file.close()
