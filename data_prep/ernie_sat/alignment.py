"""Phones in time, and upstream's rules for turning them into frames."""

from dataclasses import dataclass, field
from typing import NamedTuple

from data_prep.rows import BadRow
from modeling.ernie_sat.config import LONG_PAUSE, PAUSES, SHORT_PAUSE, SILENCE, Features

TOLERANCE_SECONDS = 0.1
DOUBTFUL = "the transcript fits the audio poorly; check that it is the right one"
_LONG_PAUSE_FRAMES = 14
_SHORTEST_GAP_SECONDS = 0.02


class Interval(NamedTuple):
    label: str
    """Empty for silence."""
    start: float
    end: float


class Timed(NamedTuple):
    phone: str
    frames: int


@dataclass
class Alignment:
    phones: list[Interval]
    words: list[Interval] = field(default_factory=list)
    is_doubtful: bool = False
    seconds: float | None = None
    """The length of the recording, where the alignment states it."""

    def timed_phones(self, frames: int, features: Features) -> list[Timed]:
        """The phones of a recording of so many frames. A TextGrid may leave out the pause at its end."""
        timed = in_frames(self.phones, features)
        tolerance = TOLERANCE_SECONDS * features.frames_per_second
        missing = frames - sum(each.frames for each in timed)
        is_this_long = self.seconds is not None and abs(features.frame_at(self.seconds) - frames) <= tolerance
        if missing > tolerance and is_this_long:
            timed.append(Timed("", missing))
        return timed


def in_frames(phones: list[Interval], features: Features) -> list[Timed]:
    """Gaps become pauses."""
    timed = []
    position = 0
    for label, start, end in phones:
        gap_frames = features.frame_at(start) - position
        gap_seconds = start - position / features.frames_per_second
        if gap_frames > 0 and gap_seconds > _SHORTEST_GAP_SECONDS:
            timed.append(Timed("", gap_frames))
            position += gap_frames
        frames = max(features.frame_at(end) - position, 0)
        timed.append(Timed(label, frames))
        position += frames
    return timed


def with_named_pauses(timed: list[Timed]) -> list[Timed]:
    """Pauses that touch are merged. One at either end is `sil`, and one inside is `sp`, or `spl` if it is long."""
    merged: list[Timed] = []
    for phone, frames in timed:
        phone = phone or SHORT_PAUSE
        if phone in PAUSES and merged and merged[-1].phone in PAUSES:
            before = merged.pop()
            frames += before.frames
            if before.phone == SILENCE:
                phone = SILENCE
        merged.append(Timed(phone, frames))
    for index, (phone, frames) in enumerate(merged):
        if phone in PAUSES and index in (0, len(merged) - 1):
            merged[index] = Timed(SILENCE, frames)
        elif phone == SHORT_PAUSE and frames >= _LONG_PAUSE_FRAMES:
            merged[index] = Timed(LONG_PAUSE, frames)
    return merged


def fitted(timed: list[Timed], frames: int, features: Features) -> list[Timed]:
    """Makes the durations add up to the audio's frames, if they nearly do."""
    total = sum(each.frames for each in timed)
    if not timed or abs(frames - total) > TOLERANCE_SECONDS * features.frames_per_second:
        aligned = total / features.frames_per_second
        heard = frames / features.frames_per_second
        raise BadRow(f"the alignment covers {aligned:.2f} s, but the audio has {heard:.2f} s")
    result = list(timed)
    missing = frames - total
    # The change begins at the end, since all that follows a changed phone would shift. No phone loses its last frame.
    for index in reversed(range(len(result))):
        phone, duration = result[index]
        spare_frames = max(duration - 1, 0)
        change = max(missing, -spare_frames)
        result[index] = Timed(phone, duration + change)
        missing -= change
    if missing:
        raise BadRow(f"{len(timed)} phones do not fit into {frames} frames")
    return result
