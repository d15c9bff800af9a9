"""Turns a row's `start`, `end`, `offset` and `duration` into the part of the recording that it means."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.data_warnings import warn
from data_prep.rows import BadRow
from data_prep.speech.audio import SEGMENT_SLACK_SECONDS, Clip, Header
from data_prep.speech.reading import IGNORED
from data_prep.speech.utterance import segment

_CLOCK_TIME = re.compile(r"(?:([0-9]{1,3}):)?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")
_WITH_DECIMAL_COMMA = re.compile(r"0,[0-9]+|[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})")  # 1,234 could be a thousand.
_ROUNDING_SECONDS = 0.05


def as_seconds(value: Any) -> float | None:
    """Reads 1.5, 1,5 and 0:01.5. Anything else gives None."""
    if isinstance(value, bool):
        return None
    if isinstance(value, str):
        value = value.strip()
        clock = _CLOCK_TIME.fullmatch(value)
        if clock:
            hours, minutes, seconds = clock.groups("0")
            return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
        if _WITH_DECIMAL_COMMA.fullmatch(value):
            value = value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass
class Times:
    """A row's times in seconds, each None where the row leaves it empty."""

    start: float | None
    end: float | None
    offset: float | None
    duration: float | None

    def clip(self, source: Path | bytes) -> Clip:
        """In a table that has times, an empty start is the recording's start, and an empty end is its end."""
        start = self.offset if self.start is None else self.start
        if start is None and self.end is None:
            return self._from_the_start(source)
        start = start or 0.0
        return segment(source, start, self._end_after(start))

    def clip_of_export(self, source: Path | bytes, place: str, start_column: str) -> Clip:
        """An export often holds clips that are cut already, with times that only say where they came from.

        The audio's own length tells the two meanings apart.
        """
        assert self.start is not None
        try:
            header = Clip(source).probe()
        except BadRow:
            return Clip(source)  # The recording is reported if it is needed.
        end = self._end_after(self.start)
        if _is_cut_already(header, self.start, end):
            warn(place, "the times are not applied, since the audio is as long as the clip that they describe")
            return Clip(source)
        if end is not None and end > header.seconds + SEGMENT_SLACK_SECONDS:
            raise BadRow(
                f"the clip from {self.start:g} to {end:g} s is not within the audio's {header.seconds:.2f} s. If the "
                f"audio is cut already, ignore the times, as in --columns {start_column}={IGNORED}"
            )
        return segment(source, self.start, end)

    def _end_after(self, start: float) -> float | None:
        if self.end is None and self.duration:
            return start + self.duration
        return self.end

    def _from_the_start(self, source: Path | bytes) -> Clip:
        """A duration that is about the recording's own only describes it, and must not trim it by its rounding."""
        if not self.duration:
            return Clip(source)
        try:
            seconds = Clip(source).probe().seconds
        except BadRow:
            return Clip(source)
        if seconds - self.duration > _ROUNDING_SECONDS:
            return segment(source, 0.0, self.duration)
        return Clip(source, stated_seconds=self.duration)


def _is_cut_already(header: Header, start: float, end: float | None) -> bool:
    if end is None:
        return start == 0 or start >= header.seconds
    # A clip that starts just after its recording does is nearly as long as that, so its tolerance is smaller.
    tolerance = min(max(start / 2, _ROUNDING_SECONDS), SEGMENT_SLACK_SECONDS)
    units_per_second = (1, 1000, header.sample_rate)
    return any(abs((end - start) / units - header.seconds) <= tolerance for units in units_per_second)
