"""A clip is named after its recording and its place in it: `wavs/day one/talk-00000900-00001700.wav`."""

import re
import unicodedata
from typing import NamedTuple

from trainyard import atomic_files

CLIPS = "wavs"
CLIP_NAME = re.compile(rf"{CLIPS}/(.+?)-([0-9]{{8,}})-([0-9]{{8,}})\.wav")
_UNFIT_FOR_A_TABLE = re.compile("[\x00-\x1f\x7f\\\\\udc80-\udcff]")


class Times(NamedTuple):
    """In milliseconds."""

    start: int
    end: int

    @classmethod
    def of(cls, start_seconds: float, end_seconds: float) -> "Times":
        return cls(round(1000 * start_seconds), round(1000 * end_seconds))

    def __str__(self) -> str:
        return f"{self.start:08d}-{self.end:08d}"

    def as_clock(self) -> str:
        return f"{_clock(self.start)}-{_clock(self.end)}"


def stem_for(recording_name: str) -> str:
    """Bytes that are not UTF-8 are spelled out, as in `%EE`, so that names which differ stay different."""
    spelled_out = _UNFIT_FOR_A_TABLE.sub(lambda found: f"%{ord(found[0]) % 256:02X}", recording_name)
    return "/".join(map(atomic_files.shortened, spelled_out.split("/")))


def clip_name(stem: str, times: Times) -> str:
    return f"{CLIPS}/{stem}-{times}.wav"


def parse(clip: str) -> tuple[str, Times] | None:
    """None for a name that we would never give, or that leads out of the corpus."""
    found = CLIP_NAME.fullmatch(clip)
    if not found or ".." in clip.split("/"):
        return None
    return found[1], Times(int(found[2]), int(found[3]))


def folded(stem: str) -> str:
    """The same for all the names that macOS or Windows take for one."""
    return unicodedata.normalize("NFC", stem).casefold()


def _clock(milliseconds: int) -> str:
    minutes, tenths = divmod(round(milliseconds / 100), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
