"""Renders an edit: the model fills in the new frames, and their audio is joined to the untouched samples."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import soxr
import torch

from modeling.devices import on_device
from modeling.ernie_sat.config import MAX_PHONES, MAX_POSITIONS, SILENCE, Features
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.model import ErnieSat, MaskedUtterance, pack
from modeling.ernie_sat.phones import ids_of
from trainyard.errors import UserError

CROSS_FADE_SECONDS = 0.01
_CONTEXT_SECONDS = 5.0
_VOCODER_CONTEXT_FRAMES = 16
Vocoder = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Segment:
    """One phone of the edited speech."""

    phone: str
    frames: int
    source: int | None = None
    """Its first frame in the recording, or None if it is to be made."""


@dataclass
class Stretch:
    """Phones that are all new, or all follow each other in the recording."""

    phones: slice
    frames: slice
    source: int | None


def stretches(segments: Sequence[Segment]) -> list[Stretch]:
    starts = [0, *itertools.accumulate(segment.frames for segment in segments)]

    def shift(index: int) -> int | None:
        source = segments[index].source
        return None if source is None else source - starts[index]

    groups = ([*indices] for _, indices in itertools.groupby(range(len(segments)), shift))
    return [
        Stretch(
            slice(group[0], group[-1] + 1), slice(starts[group[0]], starts[group[-1] + 1]), segments[group[0]].source
        )
        for group in groups
    ]


@torch.no_grad()
def fill(model: ErnieSat, source: ErnieSatFolder, segments: Sequence[Segment], recorded: torch.Tensor) -> torch.Tensor:
    """The log-mel of the edited speech, from that of the recording."""
    device, durations = next(model.parameters()).device, torch.tensor([segment.frames for segment in segments])
    unknown = torch.tensor([segment.source is None for segment in segments]).repeat_interleave(durations)
    origins = [(segment.source or 0) + frame for segment in segments for frame in range(segment.frames)]
    log_mel = recorded[torch.tensor(origins).masked_fill(unknown, 0)]
    starts = [0, *durations.cumsum(0).tolist()]
    for stretch in (stretch for stretch in stretches(segments) if stretch.source is None):
        phones = _with_context(segments, stretch.phones, source.config.features)
        frames = slice(starts[phones.start], starts[phones.stop])
        ids = ids_of([segment.phone for segment in segments[phones]], source.phones)
        speech, no_phones = source.statistics.standardise(log_mel[frames]), torch.zeros(len(ids), dtype=torch.bool)
        batch = pack([MaskedUtterance(speech, ids, durations[phones], unknown[frames], no_phones)])
        made = source.statistics.restore(model(on_device(batch, device))[0][-1].cpu())
        log_mel[stretch.frames] = made[stretch.frames.start - frames.start : stretch.frames.stop - frames.start]
        unknown[stretch.frames] = False
    return log_mel


def _with_context(segments: Sequence[Segment], new: slice, features: Features) -> slice:
    spare_phones = MAX_PHONES - (new.stop - new.start)
    spare_positions = MAX_POSITIONS - sum(segment.frames + 1 for segment in segments[new])
    if spare_phones < 2 or spare_positions < 2:
        raise UserError(f"one change may have {MAX_PHONES - 2} phones, and about a minute. Make it in several parts")
    room = min(_CONTEXT_SECONDS * features.frames_per_second, spare_positions / 2)

    def reach(outward: Sequence[Segment]) -> int:
        sizes = itertools.accumulate(segment.frames + 1 for segment in outward[: spare_phones // 2])
        count = sum(size <= room for size in sizes)
        return count - (count > 0 and outward[count - 1].phone == SILENCE)  # as training cuts it

    return slice(new.start - reach(segments[: new.start][::-1]), new.stop + reach(segments[new.stop :]))


@dataclass
class Splicer:
    samples: np.ndarray
    """The recording as [samples, channels], at its own rate."""
    sample_rate: int
    features: Features
    vocoder: Vocoder

    def _sample_at(self, frame: int) -> int:
        return round(frame * self.sample_rate / self.features.frames_per_second)

    def render(self, parts: Sequence[Stretch], log_mel: torch.Tensor) -> np.ndarray:
        """The parts in a row, with a cross-fade that is centred on each joint."""
        half = round(CROSS_FADE_SECONDS * self.sample_rate / 2)
        rising = np.linspace(0, 1, 2 * half + 2)[1:-1, None]
        pieces = [piece for piece in self._pieces(parts, log_mel, half) if len(piece) > 2 * half]
        result = np.zeros((sum(len(piece) - 2 * half for piece in pieces) + 2 * half, self.samples.shape[1]))
        position = 0
        for index, piece in enumerate(pieces):
            if index > 0:
                piece[: 2 * half] *= rising
            if index < len(pieces) - 1:
                piece[-2 * half :] *= 1 - rising
            result[position : position + len(piece)] += piece
            position += len(piece) - 2 * half
        return result[half:-half]

    def _pieces(self, parts: Sequence[Stretch], log_mel: torch.Tensor, margin: int) -> Iterator[np.ndarray]:
        for part in parts:
            frames = part.frames.stop - part.frames.start
            if part.source is not None:
                audio, first = self.samples, part.source
            else:
                start = max(part.frames.start - _VOCODER_CONTEXT_FRAMES, 0)
                around = log_mel[start : part.frames.stop + _VOCODER_CONTEXT_FRAMES]
                audio = self.vocoder(torch.cat([around, around[-1:]])).numpy()
                audio = soxr.resample(audio, self.features.sample_rate, self.sample_rate)[:, None].clip(-1, 1)
                first = part.frames.start - start
            begin, end = self._sample_at(first), min(self._sample_at(first + frames), len(audio))
            lacking = (max(margin - begin, 0), max(end + margin - len(audio), 0))
            yield np.pad(audio[max(begin - margin, 0) : end + margin].astype(np.float64), (lacking, (0, 0)))
