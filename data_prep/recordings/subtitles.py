"""Reads the cues of an SRT or a WebVTT file.

The libraries for these formats take a mistyped time for text without a word, and report no lines.
"""

import html
import itertools
import re
from pathlib import Path

from data_prep.recordings.pauses import Span
from data_prep.rows import BadRow
from data_prep.speech.audio import SEGMENT_SLACK_SECONDS
from data_prep.speech.clip_times import as_seconds
from trainyard.text_files import read_lines

SUFFIXES = (".srt", ".vtt")
_TIMES = re.compile(r"\s*[0-9:]+[.,][0-9]+\s*-*\s*[>\u2192]")
_CUE = re.compile(r"\s*[0-9]+(:[0-9]{2}){1,2}[.,][0-9]{2,3}\s*-->\s*[0-9]+(:[0-9]{2}){1,2}[.,][0-9]{2,3}(\s|$)")
_MARKUP = re.compile(r"</?[a-zA-Z][^<>]*>|<[0-9:.]+>|\{\\[^{}]*\}")
_DESCRIPTION = re.compile(r"\[[^][]*\]|\([^()]*\)|[\u266a\u266b]")
_LEAST_OVERLAP_SECONDS = 0.1


def read_subtitles(path: Path, seconds: float) -> list[Span]:
    """`seconds` is the length of the recording."""
    lines = list(read_lines(path))
    spans = []
    for is_text, block in itertools.groupby(lines, key=lambda numbered: bool(numbered[1].strip())):
        if is_text:
            spans += _cues_of_block(path, list(block), seconds)
    if not spans:
        raise BadRow(f"{path}: there is no cue, such as 00:00:01,000 --> 00:00:03,500")
    spans.sort(key=lambda span: span.start)
    for earlier, later in itertools.pairwise(spans):
        if earlier.end - later.start > _LEAST_OVERLAP_SECONDS:
            earlier.doubts.append("overlaps the next cue")
            later.doubts.append("overlaps the cue before")
        if len(earlier.text.split()) > 2 and later.text.startswith(earlier.text):
            later.doubts.append("repeats the cue before")
    return spans


def _cues_of_block(path: Path, block: list[tuple[int, str]], seconds: float) -> list[Span]:
    """A block is the lines between two empty ones."""
    starts = [index for index, (_, line) in enumerate(block) if "-->" in line or _TIMES.match(line)]
    spans = []
    for start, stop in itertools.pairwise([*starts, len(block)]):
        number, times = block[start]
        if not _CUE.match(times):
            raise BadRow(f"{path}:{number}: expected times such as 00:00:01,000 --> 00:00:03,500")
        texts = [line for _, line in block[start + 1 : stop]]
        if stop < len(block) and texts and texts[-1].strip().isdecimal():
            texts.pop()  # It is the next cue's number, where the empty line is missing.
        spans.append(_cue(f"{path}:{number}", times, texts, seconds))
    is_note = block[0][1].startswith(("WEBVTT", "NOTE", "STYLE", "REGION")) or block[0][0] == 1
    if not starts and not is_note and not block[0][1].strip().isdecimal():
        raise BadRow(f"{path}:{block[0][0]}: this text belongs to no cue. Remove it, or the empty line above it")
    return spans


def _cue(place: str, times: str, texts: list[str], seconds: float) -> Span:
    written_start, _, rest = times.partition("-->")
    start = as_seconds(written_start.strip().replace(",", "."))
    end = as_seconds(rest.split()[0].replace(",", "."))
    if start is None or end is None or start >= end:
        raise BadRow(f"{place}: the cue must end after it starts")
    if start >= seconds or end > seconds + SEGMENT_SLACK_SECONDS:
        raise BadRow(f"{place}: the cue runs past the recording's {seconds:.1f} s. Are these its subtitles?")
    written = html.unescape(_MARKUP.sub("", " ".join(texts)))
    spoken = _DESCRIPTION.sub(" ", written)
    span = Span(start, min(end, seconds), " ".join(spoken.split()))
    if spoken != written:
        span.doubts.append("a description in brackets was removed")
    if sum(line.lstrip().startswith("-") for line in texts) > 1:
        span.doubts.append("two speakers")
    return span
