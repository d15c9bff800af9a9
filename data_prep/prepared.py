"""Prepared data on disk: a report, and for each split an Arrow file that is streamed in and read by memory map."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.table import InMemoryTable

from trainyard.errors import UserError

SPLITS = ("train", "eval")
REPORT = "report.json"
HELD_OUT = "held_out.npy"
WITHDRAWN = "withdrawn.npy"
_PYTHON_ROWS = 256
_PYTHON_TOKENS = 2**22
_BATCH_BYTES = 2**25  # every rank reads the header of each batch when it starts, so there should be few
_MASK_CHUNK = 2**22


class SplitWriter:
    def __init__(self, folder: Path, name: str, schema: pa.Schema) -> None:
        self._stem = folder / name
        self._schema = schema
        self._file = self._stem.with_suffix(".arrow").open("wb")
        self._writer = pa.ipc.new_stream(self._file, schema)
        self._rows: list[dict[str, Any]] = []
        self._tokens_held = 0
        self._tables: list[pa.Table] = []
        self._bytes_held = 0
        self._lengths = array("i")
        self._digest = hashlib.sha256()

    def add(self, row: dict[str, Any], length: int, content: object) -> None:
        """`content` is what training learns from the row. Names and paths stay out of it, so that data may move."""
        self._rows.append(row)
        self._lengths.append(length)
        self._tokens_held += length
        self._digest.update(content if isinstance(content, bytes) else repr(content).encode())
        if len(self._rows) == _PYTHON_ROWS or self._tokens_held >= _PYTHON_TOKENS:
            self._convert_rows()

    def add_table(self, rows: pa.Table, lengths: np.ndarray, contents: Iterable[bytes]) -> None:
        """The same as `add` for each of the rows, but much quicker."""
        self._convert_rows()
        self._lengths.frombytes(lengths.astype(np.int32).tobytes())
        for content in contents:
            self._digest.update(content)
        self._hold(rows)

    def _convert_rows(self) -> None:
        if self._rows:
            self._hold(pa.Table.from_pylist(self._rows, self._schema))
        self._rows = []
        self._tokens_held = 0

    def _hold(self, rows: pa.Table) -> None:
        self._tables.append(rows)
        self._bytes_held += rows.nbytes
        if self._bytes_held >= _BATCH_BYTES:
            self._write_batch()

    def _write_batch(self) -> None:
        if self._tables:
            self._writer.write_table(pa.concat_tables(self._tables).combine_chunks())
        self._tables = []
        self._bytes_held = 0

    def close(self) -> np.ndarray:
        """Returns the lengths."""
        self._convert_rows()
        self._write_batch()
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
        train, evaluation = open_splits(folder)
        return cls(folder, train, evaluation, read_report(folder))


def open_splits(folder: Path) -> tuple[PreparedSplit | None, PreparedSplit | None]:
    """Where there is a `HELD_OUT` mask, it picks the evaluation rows out of the training file.

    A `WITHDRAWN` mask marks the rows of that file that turned out to be evaluation rows too.
    """
    train = open_split(folder, "train")
    evaluation = open_split(folder, "eval")
    if train and (folder / WITHDRAWN).exists():
        return _part(train, ~np.load(folder / WITHDRAWN)), evaluation
    if train is None or not (folder / HELD_OUT).exists():
        return train, evaluation
    held_out = np.load(folder / HELD_OUT)
    if not held_out.any():
        return train, None
    return _part(train, ~held_out), _part(train, held_out)


def _part(split: PreparedSplit, chosen: np.ndarray) -> PreparedSplit:
    digest = hashlib.sha256(split.fingerprint.encode())
    digest.update(chosen.data)
    fingerprint = digest.hexdigest()[:32]
    # `Dataset.select` would copy and hash the positions, at 8 bytes each, several times over.
    positions = InMemoryTable(pa.table({"indices": _positions(chosen)}))
    rows = Dataset(split.rows.data, info=split.rows.info, indices_table=positions, fingerprint=fingerprint)
    return PreparedSplit(rows, split.lengths[chosen], fingerprint)


def _positions(chosen: np.ndarray) -> np.ndarray:
    """`np.flatnonzero`, in the smallest type that holds the result."""
    positions = np.empty(np.count_nonzero(chosen), dtype=np.min_scalar_type(len(chosen)))
    filled = 0
    for start in range(0, len(chosen), _MASK_CHUNK):
        found = start + np.flatnonzero(chosen[start : start + _MASK_CHUNK])
        positions[filled : filled + len(found)] = found
        filled += len(found)
    return positions


def open_split(folder: Path, name: str) -> PreparedSplit | None:
    """None for a split without rows."""
    stem = folder / name
    try:
        # Mapped, so that the ranks of a node share one copy.
        lengths = np.asarray(np.load(stem.with_suffix(".npy"), mmap_mode="c"))
        if len(lengths) == 0:
            return None
        fingerprint = json.loads(stem.with_suffix(".json").read_text())["fingerprint"]
        rows = Dataset.from_file(str(stem.with_suffix(".arrow")))
        if len(rows) != len(lengths):
            raise ValueError(f"{len(rows)} of {len(lengths)} rows")
    except (OSError, ValueError, EOFError) as error:
        raise _unreadable(folder, error) from None
    return PreparedSplit(rows, lengths, fingerprint)


def train_fingerprint(folder: Path) -> str | None:
    """The fingerprint that a run on this folder stores."""
    train, _ = open_splits(folder)
    return train.fingerprint if train else None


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
