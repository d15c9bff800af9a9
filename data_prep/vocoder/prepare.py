"""Users' corpora in; 16-bit audio at the vocoder's rate, and its pitch, out. Transcripts are not needed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data_prep.cache import Watch
from data_prep.examples import Example, make_examples, write_entries
from data_prep.parallel import Workers
from data_prep.parts import Entry
from data_prep.preparing import Report, prepare_once
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import within_full_scale
from data_prep.speech.corpus import read_corpus
from data_prep.speech.reading import SpeechSources
from data_prep.speech.utterance import Utterance
from data_prep.vocoder.pitch import load_world, pitch_of_frames

FORMAT_VERSION = 1
FULL_SCALE = 32767
_CLIPS_PER_SHARD = 8
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "samples": pa.binary(),  # int16, a whole number of frames
        "f0": pa.binary(),  # float32, one for each frame
        "audio": pa.string(),  # where a person can listen to it
    }
)


@dataclass
class DataSettings(SpeechSources):
    sample_rate: int = 24000
    hop: int = 480
    max_seconds: float = 60.0
    min_sample_rate: int = 0


def prepare(settings: DataSettings, cache_dir: str | None, workers: int | None) -> Path:
    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        load_world()  # If it is missing, that is said once, and not by each worker.

        def read(entry: Entry) -> Iterator[Example | LeftOut]:
            rows = _watched_rows(entry, settings, watch)
            make = partial(_make_example, settings)
            return make_examples(pool, _SCHEMA, make, rows, step="Finding the pitch", items_per_shard=_CLIPS_PER_SHARD)

        return write_entries(folder, _SCHEMA, settings, read)

    return prepare_once("vocoder", {"format": FORMAT_VERSION, **asdict(settings)}, write, cache_dir, workers)


def _watched_rows(entry: Entry, settings: DataSettings, watch: Watch) -> Iterator[Utterance | LeftOut]:
    reading = replace(settings.reading(entry, takes_instructions=False), needs_text=False)
    for row in read_corpus([str(entry.path)], watch, reading=reading):
        if isinstance(row, Utterance) and row.audio and isinstance(row.audio.source, Path):
            watch(row.audio.source)
        yield row


def _make_example(settings: DataSettings, row: Utterance | LeftOut) -> Example | LeftOut:
    if isinstance(row, LeftOut):
        return row
    if row.audio is None:
        return LeftOut(row.place, "the vocoder learns from audio, and this row has only speech tokens", id=row.id)
    try:
        header = row.audio.probe()
        reason = _why_filtered(settings, header.seconds, header.sample_rate)
        if reason:
            return LeftOut(row.place, reason, malformed=False, id=row.id)
        samples = within_full_scale(row.audio.read(settings.sample_rate)).numpy()
    except BadRow as error:
        return LeftOut(row.audio_place or row.place, str(error), id=row.id)

    samples = np.pad(samples, (0, -len(samples) % settings.hop))
    f0 = pitch_of_frames(samples, settings.sample_rate, settings.hop)
    stored = np.round(samples * FULL_SCALE).astype(np.int16).tobytes()
    record = {"id": row.id, "samples": stored, "f0": f0.tobytes(), "audio": row.audio.link()}
    # The resampled values stay out of the fingerprint, since they differ in their last digits between processors.
    return Example(row.place, record, length=len(f0), content=repr((header, settings.sample_rate)).encode())


def _why_filtered(settings: DataSettings, seconds: float, sample_rate: int) -> str | None:
    if seconds > settings.max_seconds:
        return f"{seconds:.5g} is over --max_seconds {settings.max_seconds:g}. prepare_recordings.py cuts it into clips"
    if sample_rate < settings.min_sample_rate:
        return f"{sample_rate} is under --min_sample_rate {settings.min_sample_rate}"
    return None


def samples_of(row: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(row["samples"], np.int16).astype(np.float32) / FULL_SCALE


def show_pitch(row: dict[str, Any], sample_rate: int) -> dict[str, Any]:
    """A line of `preview.jsonl`."""
    f0 = np.frombuffer(row["f0"], np.float32)
    voiced = f0[f0 > 0]
    return {
        "audio": row["audio"],
        "seconds": round(len(samples_of(row)) / sample_rate, 2),
        "voiced_share": round(len(voiced) / len(f0), 2),
        "median_pitch_hz": round(float(np.median(voiced))) if len(voiced) else None,
    }
