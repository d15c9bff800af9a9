"""Turns one recording into clips with their words. What is slow is kept on disk, so a killed run goes on."""

import hashlib
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch

from data_prep.recordings.long_text import deal_out
from data_prep.recordings.pauses import Loudness, Span, frame_levels
from data_prep.recordings.sources import Recording
from data_prep.recordings.subtitles import read_subtitles
from data_prep.rows import BadRow
from data_prep.speech.audio import Clip, within_full_scale, write_wav
from modeling import whisper
from modeling.devices import best_device
from trainyard import durable
from trainyard.errors import UserError
from trainyard.text_files import read_text

PROGRESS = ".progress"
CLIPS = "wavs"
MAX_TRANSCRIPT_BYTES = 2**22
_CLIPS_PER_SAVE = 8
_LEAST_LOG_PROB = -0.7
_LETTERS_PER_SECOND = (1, 30)
_MOST_CLIPPED_SHARE = 0.002
_SHORTEST_SECONDS = 0.1
_SILENT_PEAK = 1e-3


@dataclass(frozen=True)
class Settings:
    """Named like the options that set them."""

    min_pause: float
    min_seconds: float
    max_seconds: float
    silence_db: float | None
    asr_model: str
    asr_language: str | None


@dataclass
class Cut:
    cut_from: str
    text: str
    doubts: list[str]
    audio: str | None
    """The clip's path in the output. It is None if there is nothing to learn, and `doubts` then says why."""


def recording_key(recording: Recording, settings: Settings) -> str:
    files = [(file.stat().st_size, file.stat().st_mtime_ns) for file in (recording.path, recording.words_file) if file]
    return hashlib.sha256(repr((recording.name, files, settings)).encode()).hexdigest()[:24]


def check(recording: Recording) -> None:
    """Finds what can be found quickly, before hours are spent on the other recordings."""
    seconds = Clip(recording.path).probe().seconds
    if recording.words_file is None:
        return
    if recording.words_file.stat().st_size > MAX_TRANSCRIPT_BYTES:
        raise BadRow(f"{recording.words_file} is over {MAX_TRANSCRIPT_BYTES // 2**20} MiB")
    try:
        text = read_text(recording.words_file)
    except UserError as error:
        raise BadRow(str(error)) from None
    if recording.has_subtitles:
        read_subtitles(recording.words_file, seconds)
    elif "-->" in text:
        raise BadRow(f"{recording.words_file} holds times. If it is subtitles, name it .srt or .vtt")


class Cutter:
    def __init__(self, settings: Settings, output: Path) -> None:
        self._settings = settings
        self._output = output

    @cached_property
    def _whisper(self) -> whisper.Whisper:
        """It is only downloaded if a recording needs it."""
        settings = self._settings
        return whisper.Whisper(whisper.find_whisper(settings.asr_model), best_device(), settings.asr_language)

    def cut(self, recording: Recording) -> list[Cut]:
        progress = self._output / PROGRESS / recording_key(recording, self._settings)
        progress.mkdir(parents=True, exist_ok=True)
        done = durable.read_object(progress / "cuts.json")
        if done and all((self._output / cut["audio"]).is_file() for cut in done["cuts"] if cut["audio"]):
            return [Cut(**cut) for cut in done["cuts"]]
        cuts = [self._write_clip(recording, span) for span in self._spans(recording, progress)]
        durable.write_json(progress / "cuts.json", {"cuts": list(map(asdict, cuts))})
        return cuts

    def _spans(self, recording: Recording, progress: Path) -> list[Span]:
        settings = self._settings
        seconds = Clip(recording.path).probe().seconds
        loudness = Loudness(frame_levels(recording.path), settings.silence_db)
        if recording.words_file and recording.has_subtitles:
            spans = read_subtitles(recording.words_file, seconds)
        else:
            transcript = " ".join(read_text(recording.words_file).split()) if recording.words_file else ""
            if transcript and seconds <= settings.max_seconds:
                return [Span(0.0, seconds, transcript)]
            spans = loudness.spans(settings.min_pause, settings.min_seconds, settings.max_seconds)
            if not spans:
                return [Span(0.0, seconds)]
            self._transcribe(recording, spans, progress, marks_doubts=not transcript)
            if transcript:
                spans = deal_out(transcript, spans)
        for span in spans:
            if loudness.is_in_speech(span.start) or loudness.is_in_speech(span.end):
                span.doubts.append("cut in the middle of speech")
        return spans

    def _transcribe(self, recording: Recording, spans: list[Span], progress: Path, marks_doubts: bool) -> None:
        for first in range(0, len(spans), _CLIPS_PER_SAVE):
            batch = spans[first : first + _CLIPS_PER_SAVE]
            file = progress / f"heard-{first}.json"
            saved: dict[str, Any] = durable.read_object(file)
            if not saved:
                clips = [_read(recording, span) for span in batch]
                resampled = [torch.from_numpy(soxr.resample(each, rate, whisper.SAMPLE_RATE)) for each, rate in clips]
                saved = {"heard": list(map(asdict, self._whisper.transcribe(resampled)))}
                durable.write_json(file, saved)
            for span, heard in zip(batch, saved["heard"], strict=True):
                span.text = heard["text"]
                if marks_doubts and heard["log_prob"] < _LEAST_LOG_PROB:
                    span.doubts.append("Whisper is unsure")

    def _write_clip(self, recording: Recording, span: Span) -> Cut:
        cut_from = f"{recording.name} {_clock(span.start)}-{_clock(span.end)}"
        seconds = span.end - span.start
        letters = len(re.findall(r"[^\W_]", span.text))
        if seconds < _SHORTEST_SECONDS or not letters:
            return Cut(cut_from, span.text, ["too short" if letters else "no words"], None)
        samples, rate = _read(recording, span)
        if np.ptp(samples) / 2 < _SILENT_PEAK:
            return Cut(cut_from, span.text, ["silent"], None)

        doubts = list(span.doubts)
        slowest, fastest = _LETTERS_PER_SECOND
        if not slowest <= letters / seconds <= fastest:
            doubts.append(f"{letters} letters in {seconds:.1f} s")
        if np.mean(np.abs(samples) > 0.999) > _MOST_CLIPPED_SHARE:
            doubts.append("distorted by clipping")
        if seconds > self._settings.max_seconds:
            doubts.append("longer than --max_seconds")

        audio = f"{CLIPS}/{recording.name}-{round(1000 * span.start):08d}-{round(1000 * span.end):08d}.wav"
        (self._output / audio).parent.mkdir(parents=True, exist_ok=True)
        with durable.new_file(self._output / audio) as draft:
            write_wav(draft, within_full_scale(torch.from_numpy(samples)), rate)
        return Cut(cut_from, span.text, doubts, audio)


def _read(recording: Recording, span: Span) -> tuple[np.ndarray, int]:
    """Mono, at the recording's own rate."""
    channels, rate, _ = Clip(recording.path, span.start, span.end).read_as_stored()
    return channels.mean(axis=1).astype(np.float32), rate


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
