"""Recognises the layout of a speech corpus and streams its utterances."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep import tables
from data_prep.cache import Watch
from data_prep.folders import walk
from data_prep.rows import LeftOut
from data_prep.speech import kaldi, loose_files
from data_prep.speech.audio import AUDIO_SUFFIXES
from data_prep.speech.ljspeech import read_ljspeech
from data_prep.speech.utterance import (
    COLUMNS,
    COLUMNS_WITHOUT_AUDIO,
    TOKEN_COLUMNS,
    Utterance,
    Utterances,
    from_record,
    names_an_utterance,
)
from trainyard.errors import DataError
from trainyard.text_files import numbered_lines

ROWS_ALWAYS_WITH_AUDIO = 8
_INDEX_FILES = ("data.list", "metadata.csv", "metadata.tsv", "metadata.jsonl")
_SHARD_NAME = re.compile(r".*\.parquet|parquet_[0-9]+\.tar", re.IGNORECASE)  # upstream's shards end in .tar
_AUDIO_CELL = re.compile(rf"({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\"?([{tables.SEPARATORS}]|$)", re.IGNORECASE)


def read_corpus(sources: Sequence[str], watch: Watch, always_audio: bool = True) -> Utterances:
    """Without `always_audio`, rows that have speech tokens may come without their audio, except for a file's first."""
    reader = _Reader(watch, always_audio)
    for source in map(Path, sources):
        if not source.exists():
            raise DataError(f"{source} does not exist")
        try:
            for row in reader.folder(source) if source.is_dir() else reader.file(source):
                if isinstance(row, Utterance):
                    row.text = " ".join(row.text.split())
                yield row
        except PermissionError as error:
            raise DataError(f"{error.filename}: {error.strerror}") from None


@dataclass
class _Reader:
    watch: Watch
    always_audio: bool

    def folder(self, path: Path) -> Utterances:
        self.watch(path)
        if kaldi.is_kaldi_folder(path):
            return kaldi.read_kaldi(path, self.watch)
        with os.scandir(path) as entries:
            indexes = {entry.name.lower(): entry.name for entry in entries if entry.name.lower() in _INDEX_FILES}
        if indexes:
            return self.file(path / indexes[min(indexes, key=_INDEX_FILES.index)])
        shards: list[Path] = []
        for folder, names in walk(path, self.watch):
            if any(map(loose_files.is_audio, names)):
                return loose_files.read_loose_files(path, self.watch)
            shards += (folder / name for name in names if _SHARD_NAME.fullmatch(name))
        if not shards:
            raise DataError(
                f"{path} holds no audio files, wav.scp, metadata.csv or data.list. For a JSONL or CSV, name the file"
            )
        return itertools.chain.from_iterable(map(self.file, shards))

    def file(self, path: Path) -> Utterances:
        self.watch(path)
        suffix = path.suffix.lower()
        if path.name in kaldi.FILES:
            return kaldi.read_kaldi(path.parent, self.watch)
        if _SHARD_NAME.fullmatch(path.name) or tables.is_parquet(path):
            return _from_records(self._shard(path), path)
        if suffix in (*AUDIO_SUFFIXES, ".xlsx", ".xls", ".ods", ".zip", ".gz", ".tar"):
            raise DataError(f"{path} is not a table of utterances. Give a folder, or a JSONL, CSV or Parquet file")
        opening = [line.strip() for _, line in itertools.islice(numbered_lines(path), 30) if line.strip()] or [""]
        has_bars = any("|" in line for line in opening)
        if suffix in tables.JSON_SUFFIXES or opening[0].startswith("{"):
            return _from_records(tables.read_json(path), path)
        if suffix == ".list" and not has_bars:
            return self._shard_list(path)
        if header := tables.find_header(path, names_an_utterance):
            return _from_records(tables.read_delimited(path, *header, sign_of_a_row=_AUDIO_CELL), path)
        if has_bars:
            return read_ljspeech(path, self.watch)
        raise DataError(f"{path}:1: expected a header with `text` and `audio` or `speech_tokens`: {opening[0][:80]!r}")

    def _shard(self, path: Path) -> tables.Records:
        """Audio is nearly all of a shard's bytes, so it is only read as far as some row needs it."""
        whole_rows = enumerate(tables.read_parquet(path, COLUMNS))
        for index, record in enumerate(tables.read_parquet(path, COLUMNS_WITHOUT_AUDIO)):
            if isinstance(record, tables.Record):
                has_tokens = any(record.fields.get(name) is not None for name in TOKEN_COLUMNS)
                if self.always_audio or index < ROWS_ALWAYS_WITH_AUDIO or not has_tokens:
                    unreadable = LeftOut(record.place, "the audio in the Parquet file is unreadable")
                    record = next((row for position, row in whole_rows if position == index), unreadable)
            yield record

    def _shard_list(self, path: Path) -> Utterances:
        for number, line in numbered_lines(path):
            if not (written := line.strip().replace("\\", "/")) or written.startswith("#"):
                continue
            # Upstream's paths often start from the recipe's folder. It writes the shards beside the list.
            candidates = [path.parent / written, *(folder / written for folder in path.parent.parents)]
            if Path(written).parent.name == path.parent.name:
                candidates.append(path.parent / Path(written).name)
            for shard in dict.fromkeys(candidates):
                self.watch(shard)
                if os.path.isfile(shard):  # noqa: PTH113 (it never raises)
                    yield from _from_records(self._shard(shard), shard)
                    break
            else:
                yield LeftOut(f"{path}:{number}", f"the shard {path.parent / written[:300]} does not exist")


def _from_records(records: tables.Records, path: Path) -> Utterances:
    for record in records:
        yield record if isinstance(record, LeftOut) else from_record(record, path.parent)
