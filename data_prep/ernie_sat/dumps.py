"""Upstream's `dump/SPLIT/{raw,norm}/metadata.jsonl`, whose mel spectrograms are computed already."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data_prep import tables
from data_prep.cache import Watch
from data_prep.ernie_sat.alignment import Timed
from data_prep.rows import BadRow, LeftOut
from modeling.ernie_sat import phones, statistics
from trainyard.errors import DataError

_INDEX = "metadata.jsonl"


@dataclass
class Dumped:
    place: str
    id: str
    timed: list[Timed]
    file: Path
    standardised_by: statistics.Statistics | None

    def log_mel(self, bins: int) -> torch.Tensor:
        try:
            mel = torch.from_numpy(np.load(self.file, allow_pickle=False).astype(np.float32))
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise BadRow(f"{self.file} is not a NumPy array: {getattr(error, 'strerror', None) or error}") from None
        if mel.ndim != 2 or mel.shape[1] != bins or not mel.isfinite().all():
            raise BadRow(f"{self.file} must be finite and [frames, {bins}], and is {list(mel.shape)}")
        return self.standardised_by.restore(mel) if self.standardised_by else mel


def find_dump(source: Path) -> Path | None:
    """The index, if `source` is one, holds one, or is a split's folder."""
    for path in (source, source / _INDEX, source / "raw" / _INDEX, source / "norm" / _INDEX):
        if path.is_file() and path.suffix.lower() in tables.JSON_SUFFIXES:
            first = next((record for record in tables.read_json(path) if isinstance(record, tables.Record)), None)
            if first and {"speech", "durations"} <= first.fields.keys():
                return path
    return None


class DumpReader:
    def __init__(self, index: Path, bins: int, watch: Watch) -> None:
        self._index, self._bins, self._watch = index, bins, watch
        self._norm: tuple[list[str], statistics.Statistics] | None = None

    def __iter__(self) -> Iterator[Dumped | LeftOut]:
        self._watch(self._index)
        seen: dict[str, str] = {}
        for record in tables.read_json(self._index):
            if isinstance(record, LeftOut):
                yield record
                continue
            name = str(record.fields.get("utt_id", Path(record.place).name))
            if seen.setdefault(name, record.place) != record.place:  # upstream appends when it prepares again
                yield LeftOut(record.place, f"{name} is already at {seen[name]}", malformed=False, id=name)
                continue
            try:
                yield self._row(record.place, name, record.fields)
            except BadRow as error:
                yield LeftOut(record.place, str(error), id=name)

    def _row(self, place: str, name: str, fields: dict[str, Any]) -> Dumped:
        durations, written, scale = _whole_numbers(fields, "durations"), fields.get("speech"), None
        if "phones" in fields:
            symbols = fields["phones"]
            if not isinstance(symbols, list) or not all(isinstance(each, str) and each.strip() for each in symbols):
                raise BadRow("`phones` must be a list of texts")
        else:
            ids = _whole_numbers(fields, "text")
            known, scale = self._norm = self._norm or self._read_norm_files()
            if max(ids) >= len(known):
                raise BadRow(f"the phone id {max(ids)} is not in {phones.FILE_NAME}")
            symbols = [known[index] for index in ids]
        if len(symbols) != len(durations):
            raise BadRow(f"{len(symbols)} phones have {len(durations)} durations")
        if not isinstance(written, str) or "\0" in written:
            raise BadRow("`speech` must be the path of a .npy file")
        # The paths are absolute, and dumps get moved.
        folder, file_name = self._index.parent, written.replace("\\", "/").rpartition("/")[2][:250]
        beside = folder / "data_speech" / file_name
        self._watch(beside)
        self._watch(file := beside if beside.is_file() else folder / written)
        return Dumped(place, name, list(map(Timed, symbols, durations)), file, scale)

    def _read_norm_files(self) -> tuple[list[str], statistics.Statistics]:
        phone_map, mel = self._nearest(phones.FILE_NAME), self._nearest(statistics.MEL_FILE)
        return phones.read_phone_list(phone_map), statistics.Statistics(statistics.read_mel_statistics(mel, self._bins))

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
