"""Prepared data on disk: a report, and for each split an Arrow file that is streamed in and read by memory map."""

import hashlib
import json
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from trainyard.errors import UserError

SPLITS = ("train", "eval")
REPORT, HELD_OUT = "report.json", "held_out.npy"
_ROWS_PER_BATCH, _TOKENS_PER_BATCH = 1000, 2**22


class SplitWriter:
    def __init__(self, folder: Path, name: str, schema: pa.Schema) -> None:
        self._stem = folder / name
        self._schema = schema
        self._file = self._stem.with_suffix(".arrow").open("wb")
        self._writer = pa.ipc.new_stream(self._file, schema)
        self._rows: list[dict[str, Any]] = []
        self._tokens_held = 0
        self._lengths = array("i")
        self._digest = hashlib.sha256()

    def add(self, row: dict[str, Any], length: int, content: object) -> None:
        """`content` is what training learns from the row. Names and paths stay out of it, so that data may move."""
        self._rows.append(row)
        self._lengths.append(length)
        self._tokens_held += length
        self._digest.update(content if isinstance(content, bytes) else repr(content).encode())
        if len(self._rows) == _ROWS_PER_BATCH or self._tokens_held >= _TOKENS_PER_BATCH:
            self._write_rows()

    def _write_rows(self) -> None:
        self._writer.write_batch(pa.RecordBatch.from_pylist(self._rows, self._schema))
        self._rows, self._tokens_held = [], 0

    def close(self) -> np.ndarray:
        """Returns the lengths."""
        self._write_rows()
        self._writer.close()
        self._file.close()
        lengths = np.array(self._lengths, dtype=np.int32)
        np.save(self._stem.with_suffix(".npy"), lengths)
        self._stem.with_suffix(".json").write_text(json.dumps({"fingerprint": self._digest.hexdigest()[:32]}))
        return lengths


@dataclass
class PreparedSplit:
    rows: Dataset
    lengths: np.ndarray
    fingerprint: str


@dataclass
class PreparedData:
    folder: Path
    train: PreparedSplit | None
    eval: PreparedSplit | None
    report: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "PreparedData":
        return cls(folder, *open_splits(folder), read_report(folder))


def open_splits(folder: Path) -> tuple[PreparedSplit | None, PreparedSplit | None]:
    train, evaluation = (open_split(folder, name) for name in SPLITS)
    if train is None or not (folder / HELD_OUT).exists():
        return train, evaluation
    held_out = np.load(folder / HELD_OUT)
    return (_part(train, ~held_out), _part(train, held_out)) if held_out.any() else (train, None)


def _part(split: PreparedSplit, chosen: np.ndarray) -> PreparedSplit:
    fingerprint = hashlib.sha256(split.fingerprint.encode() + chosen.tobytes()).hexdigest()[:32]
    rows = split.rows.select(np.flatnonzero(chosen), keep_in_memory=True)
    return PreparedSplit(rows, split.lengths[chosen], fingerprint)


def open_split(folder: Path, name: str) -> PreparedSplit | None:
    """None for a split without rows."""
    stem = folder / name
    try:
        lengths = np.load(stem.with_suffix(".npy"))
        if len(lengths) == 0:
            return None
        fingerprint = json.loads(stem.with_suffix(".json").read_text())["fingerprint"]
        rows = Dataset.from_file(str(stem.with_suffix(".arrow")))
        if len(rows) != len(lengths):
            raise ValueError(f"{len(rows)} of {len(lengths)} rows")
    except (OSError, ValueError, EOFError) as error:
        raise _unreadable(folder, error) from None
    return PreparedSplit(rows, lengths, fingerprint)


def read_report(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / REPORT).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise _unreadable(folder, error) from None


def has_report(folder: Path) -> bool:
    return (folder / REPORT).is_file()


def _unreadable(folder: Path, error: Exception) -> UserError:
    if not folder.exists():
        return UserError(f"this node does not see {folder}. --cache_dir must be on a shared file system")
    return UserError(f"the prepared data is damaged ({error}). Remove {folder} and it is made again")
