"""Upstream's `dump/SPLIT/{raw,norm}/metadata.jsonl`, whose mel spectrograms are computed already."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch

from data_prep import tables
from data_prep.cache import Watch
from data_prep.data_warnings import collecting_warnings, warn
from data_prep.ernie_sat.alignment import Timed
from data_prep.folders import files_below, warn_of_unused_files
from data_prep.parts import part_named
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio_finder import is_file
from modeling.ernie_sat import phones, statistics
from trainyard.errors import DataError
from trainyard.text_files import unpacked_suffix

_INDEX = "metadata.jsonl"
_MEL_FOLDER = "data_speech"
_DERIVED_KEYS = ("text_lengths", "speech_lengths", "align_start", "align_end")  # They follow from the durations.
_KNOWN_KEYS = {"utt_id", "speech", "durations", "phones", "text", *_DERIVED_KEYS}
_LARGEST_LOG_MEL = 100


@dataclass
class Dumped:
    place: str
    id: str
    timed: list[Timed]
    file: Path
    standardised_by: statistics.Statistics | None
    split: str | None = None

    def log_mel(self, bins: int) -> torch.Tensor:
        try:
            mel = torch.from_numpy(np.load(self.file, allow_pickle=False).astype(np.float32))
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise BadRow(f"{self.file} is not a NumPy array: {getattr(error, 'strerror', None) or error}") from None
        if mel.ndim != 2 or mel.shape[1] != bins or not mel.isfinite().all():
            raise BadRow(f"{self.file} must be finite and [frames, {bins}], and is {list(mel.shape)}")
        if (mel.abs() > _LARGEST_LOG_MEL).any():
            raise BadRow(f"{self.file} holds {mel.abs().max():.3g}, so it is not the logarithm of a mel spectrogram")
        return self.standardised_by.restore(mel) if self.standardised_by else mel


def find_dumps(source: Path, watch: Watch) -> list[Path]:
    """The index that `source` is or holds, or else that of each of its parts."""
    index = _index_of(source)
    if index or not source.is_dir():
        return [index] if index else []
    watch(source)
    parts = sorted(folder for folder in source.glob("*/") if part_named(folder.name))
    return list(filter(None, map(_index_of, parts)))


def _index_of(source: Path) -> Path | None:
    for path in (source, source / _INDEX, source / "raw" / _INDEX, source / "norm" / _INDEX):
        if path.is_file() and unpacked_suffix(path) in tables.JSON_SUFFIXES:
            with collecting_warnings():  # They come again when the rows are read.
                first = next((row for row in tables.read_json(path) if isinstance(row, tables.Record)), None)
            if first and {"speech", "durations"} <= first.fields.keys():
                return path
    return None


class DumpReader:
    def __init__(self, index: Path, bins: int, watch: Watch, split: str | None = None) -> None:
        self._split = split
        self._index = index
        self._bins = bins
        self._watch = watch
        self._norm: tuple[list[str], statistics.Statistics] | None = None

    def __iter__(self) -> Iterator[Dumped | LeftOut]:
        self._watch(self._index)
        first_places: dict[str, str] = {}
        unused_keys: dict[str, None] = {}
        used_files = []
        for record in tables.read_json(self._index):
            if isinstance(record, LeftOut):
                yield record
                continue
            unused_keys.update(dict.fromkeys(key for key in record.fields if key not in _KNOWN_KEYS))
            name = str(record.fields.get("utt_id", Path(record.place).name))
            if name in first_places:  # Upstream appends to the index when it prepares again.
                yield LeftOut.aside(record.place, f"{name} is already at {first_places[name]}", name)
                continue
            first_places[name] = record.place
            try:
                row = self._row(record.place, name, record.fields)
            except BadRow as error:
                yield LeftOut(record.place, str(error), id=name)
                continue
            used_files.append(row.file)
            yield row

        for key in unused_keys:
            warn(self._index, f"the column `{key}` is not used")
        if (self._index.parent / _MEL_FOLDER).is_dir():
            warn_of_unused_files(files_below(self._index.parent / _MEL_FOLDER, self._watch), used_files)

    def _row(self, place: str, name: str, fields: dict[str, Any]) -> Dumped:
        durations = _whole_numbers(fields, "durations")
        symbols, standardised_by = self._phones(fields)
        if len(symbols) != len(durations):
            raise BadRow(f"{len(symbols)} phones have {len(durations)} durations")
        timed = list(map(Timed, symbols, durations))
        return Dumped(place, name, timed, self._mel_file(fields.get("speech")), standardised_by, self._split)

    def _phones(self, fields: dict[str, Any]) -> tuple[list[str], statistics.Statistics | None]:
        """A `raw` dump has the phones' names. A `norm` dump has their ids, and its mel is standardised."""
        if "phones" in fields:
            symbols = fields["phones"]
            if not isinstance(symbols, list) or not all(isinstance(each, str) and each.strip() for each in symbols):
                raise BadRow("`phones` must be a list of texts")
            return symbols, None
        ids = _whole_numbers(fields, "text")
        if self._norm is None:
            self._norm = self._read_norm_files()
        known_phones, standardised_by = self._norm
        if max(ids) >= len(known_phones):
            raise BadRow(f"the phone id {max(ids)} is not in {phones.FILE_NAME}")
        return [known_phones[index] for index in ids], standardised_by

    def _mel_file(self, written: Any) -> Path:
        """The paths are absolute, and dumps get moved, so a file of that name beside the index wins."""
        if not isinstance(written, str) or "\0" in written:
            raise BadRow("`speech` must be the path of a .npy file")
        beside = self._index.parent / _MEL_FOLDER / PureWindowsPath(written).name[:250]
        self._watch(beside)
        if is_file(beside):
            return beside
        self._watch(self._index.parent / written)
        return self._index.parent / written

    def _read_norm_files(self) -> tuple[list[str], statistics.Statistics]:
        known_phones = phones.read_phone_list(self._nearest(phones.FILE_NAME))
        mel_statistics = statistics.read_mel_statistics(self._nearest(statistics.MEL_FILE), self._bins)
        return known_phones, statistics.Statistics(mel_statistics)

    def _nearest(self, name: str) -> Path:
        for folder in self._index.absolute().parents[:3]:
            for path in (folder / name, folder / "train" / name):
                self._watch(path)
                if path.is_file():
                    return path
        raise DataError(f"{self._index} is a `norm` dump, which needs its {name} beside it or in a folder above")


def _whole_numbers(fields: dict[str, Any], name: str) -> list[int]:
    values = fields.get(name)
    if not (values and isinstance(values, list) and all(type(each) is int and 0 <= each < 2**31 for each in values)):
        raise BadRow(f"`{name}` must be a list of whole numbers")
    return values
