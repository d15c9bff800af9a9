"""Plays a recording once from its start, so that the cost follows its length and each part is as in a full decode."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from data_prep.rows import BadRow
from data_prep.speech.audio import SEGMENT_SLACK_SECONDS, Clip, check_samples
from data_prep.speech.decoders import Decoder, Undecodable, open_in_order

_CANCELLED_SHARE = 0.5  # Of the channels' own level, the mean of two keeps less than this only if one is inverted.


class Tape:
    def __init__(self, decoder: Decoder, name: str, seconds: float) -> None:
        self._blocks = decoder.blocks()
        self._name = name
        self._held: list[np.ndarray] = []
        self._held_from = 0
        self._held_until = 0
        self.seconds = seconds
        self.rate = decoder.sample_rate

    def read(self, start: float, end: float) -> np.ndarray:
        """Mono. Parts may overlap, but none may start before the last one did."""
        first = round(start * self.rate)
        stop = round(min(end, self.seconds) * self.rate)
        assert first >= self._held_from
        self._drop_before(first)
        while self._held_until < stop and (block := next(self._blocks, None)) is not None:
            self._held.append(block)
            self._held_until += len(block)
            self._drop_before(first)
        if stop - self._held_until > SEGMENT_SLACK_SECONDS * self.rate:
            raise Undecodable(f"is cut short: {self._held_until / self.rate:.2f} of {self.seconds:.2f} s")
        if first >= min(stop, self._held_until):
            return np.zeros(1, np.float32)
        channels = np.concatenate(self._held)[first - self._held_from : stop - self._held_from]
        check_samples(channels, self._name)
        return _mono(channels)

    def _drop_before(self, first: int) -> None:
        while self._held and self._held_from + len(self._held[0]) <= first:
            self._held_from += len(self._held.pop(0))


@contextmanager
def playing(path: Path) -> Iterator[Tape]:
    seconds = Clip(path).probe().seconds
    try:
        with path.open("rb") as raw, open_in_order(raw, seconds) as decoder:
            yield Tape(decoder, str(path), seconds)
    except Undecodable as error:
        raise BadRow(f"{path} {error}") from None


def _mono(channels: np.ndarray) -> np.ndarray:
    """The mean of the channels, or the loudest one where they would cancel each other out."""
    if channels.shape[1] == 1:
        return channels[:, 0]
    tracks = np.ascontiguousarray(channels.T)
    mean = tracks.mean(axis=0)
    levels = tracks.std(axis=1)
    return tracks[levels.argmax()] if mean.std() < _CANCELLED_SHARE * levels.mean() else mean
