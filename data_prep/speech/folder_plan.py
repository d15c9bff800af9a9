"""Decides which files of a folder describe its utterances."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from data_prep.speech import kaldi
from data_prep.speech.reading import Reading
from data_prep.speech.transcripts import Transcripts

SHARD_NAME = re.compile(r".*\.parquet|parquet_[0-9]+\.tar", re.IGNORECASE)  # Upstream's shards end in .tar.
_INDEX_NAMES = ("data.list", "metadata.csv", "metadata.tsv", "metadata.jsonl")
_PACKED_INDEX_NAMES = tuple(f"{name}{suffix}" for name in _INDEX_NAMES for suffix in (".gz", ".zst", ".bz2"))
_COMMON_VOICE_TRAINING = ("train.tsv", "validated.tsv")
_COMMON_VOICE_EVALUATION = ("dev.tsv", "test.tsv", "validated.tsv")


def own_index(folder: Path) -> Path | None:
    """A file that says by its name that it describes the whole folder."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_file()]
    return _index_among(folder, names)


def _index_among(folder: Path, names: Collection[str], further: Sequence[str] = ()) -> Path | None:
    for name in (kaldi.RECORDINGS, kaldi.TOKENS):
        if name in names:
            return folder / name
    by_lower_case = {name.lower(): name for name in names}
    for name in (*_INDEX_NAMES, *_PACKED_INDEX_NAMES, *further):
        if name in by_lower_case:
            return folder / by_lower_case[name]
    return None


def indexes_below(files: Sequence[Path], transcripts: Transcripts, reading: Reading) -> list[Path]:
    """The tables of the folder's parts, such as `train/metadata.csv`, and none that lies below another.

    Where recordings have transcripts of their own, a table is more likely made from those, and is not read as well.
    """
    names_by_folder: dict[Path, list[str]] = defaultdict(list)
    for file in files:
        names_by_folder[file.parent].append(file.name)
    above_audio = _folders_above(transcripts.recordings)
    above_transcribed = _folders_above(transcripts.by_recording)

    indexes: dict[Path, Path] = {}
    for folder, names in names_by_folder.items():
        if folder in above_transcribed or (above_transcribed and folder not in above_audio):
            continue
        if any(parent in indexes for parent in folder.parents):
            continue
        further = ["metadata.parquet"]
        if folder / "clips" in above_audio:
            further += _COMMON_VOICE_TRAINING if reading.is_for_training else _COMMON_VOICE_EVALUATION
        lists = [name.lower() for name in names if name.lower().endswith(".list")]
        if len(lists) == 1:  # GPT-SoVITS lets the user name it.
            further += lists
        index = _index_among(folder, names, further)
        if index:
            indexes[folder] = index
    return list(indexes.values())


def _folders_above(files: Collection[Path]) -> set[Path]:
    folders = {file.parent for file in files}
    return folders | {parent for folder in folders for parent in folder.parents}
