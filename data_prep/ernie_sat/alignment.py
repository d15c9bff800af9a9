"""Phones in time, and upstream's rules for turning them into frames."""

from dataclasses import dataclass, field
from typing import NamedTuple

from data_prep.rows import BadRow
from modeling.ernie_sat.config import LONG_PAUSE, PAUSES, SHORT_PAUSE, SILENCE, Features

TOLERANCE_SECONDS = 0.1
DOUBTFUL = "the transcript fits the audio poorly; check that it is the right one"
_LONG_PAUSE_FRAMES = 14


class Interval(NamedTuple):
    label: str
    """Empty for silence."""
    start: float
    end: float


@dataclass
class Alignment:
    phones: list[Interval]
    words: list[Interval] = field(default_factory=list)
    is_doubtful: bool = False


class Timed(NamedTuple):
    phone: str
    frames: int


def in_frames(phones: list[Interval], features: Features) -> list[Timed]:
    """Gaps become pauses."""
    timed, position = [], 0
    for label, start, end in phones:
        if (gap := features.frame_at(start) - position) > 0 and start - position / features.frames_per_second > 0.02:
            timed.append(Timed("", gap))
            position += gap
        timed.append(Timed(label, max(features.frame_at(end) - position, 0)))
        position += timed[-1].frames
    return timed


def with_named_pauses(timed: list[Timed]) -> list[Timed]:
    """Pauses that touch are merged. One at either end is `sil`, and one inside is `sp`, or `spl` if it is long."""
    merged: list[Timed] = []
    for phone, frames in timed:
        phone = phone or SHORT_PAUSE
        if phone in PAUSES and merged and merged[-1].phone in PAUSES:
            before = merged.pop()
            phone, frames = SILENCE if SILENCE in (phone, before.phone) else phone, frames + before.frames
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
        aligned, heard = (count / features.frames_per_second for count in (total, frames))
        raise BadRow(f"the alignment covers {aligned:.2f} s, but the audio has {heard:.2f} s")
    result, missing = list(timed), frames - total
    for index in reversed(range(len(result))):  # from the end, since all that follows a change would shift
        phone, own = result[index]
        change = max(missing, min(1 - own, 0))
        result[index], missing = Timed(phone, own + change), missing - change
    if missing:
        raise BadRow(f"{len(timed)} phones do not fit into {frames} frames")
    return result
