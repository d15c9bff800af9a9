"""Prepares data whose rows each become one example on their own: one streaming pass, then the split."""

import hashlib
import logging
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data_prep.holdout import content_key, hold_out
from data_prep.prepared import SPLITS, PreparedSplit, SplitWriter, open_split, read_report
from data_prep.rows import LeftOut, ProgressLog, SplitReport, check_reports, length_statistics, log_summary
from trainyard.errors import DataError

logger = logging.getLogger(__name__)
_HELD_OUT = "held_out.npy"


@dataclass
class Sources:
    train_data: list[str]
    eval_data: list[str] = field(default_factory=list)
    eval_ratio: float = 0.05
    seed: int = 42
    skip_bad_rows: bool = False

    @classmethod
    def from_options(cls, options: Any, sample: Callable[[], Path]) -> "Sources":
        """From a script's options. `sample` gives its built-in data."""
        train_data = [] if options.eval_only and options.eval_data else options.train_data
        if not train_data and not (options.eval_only and options.eval_data):
            logger.info("There is no --train_data, so this run uses the built-in sample")
            train_data = [str(sample())]
        return cls(train_data, options.eval_data, options.eval_ratio, options.seed, options.on_bad_rows == "skip")


@dataclass
class Example:
    place: str
    row: dict[str, Any]
    """With an "id"."""
    length: int
    content: bytes
    """What is learned from it. Names and paths stay out, so that the data may move."""
    notes: list[str] = field(default_factory=list)
    """What was mended in it, or is odd."""


@dataclass
class PreparedData:
    train: PreparedSplit | None
    eval: PreparedSplit | None
    report: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "PreparedData":
        return cls(*open_splits(folder), read_report(folder))


def write_splits(
    folder: Path, schema: pa.Schema, sources: Sources, read: Callable[[Path], Iterable[Example | LeftOut]]
) -> dict[str, Any]:
    """Returns the data report. Held-out rows stay in the training file, and a mask picks them."""
    given = {"train": sources.train_data, "eval": sources.eval_data}
    for path in (*sources.train_data, *sources.eval_data):
        if not Path(path).exists():
            raise DataError(f"{path} does not exist")
    reports = {split: SplitReport() for split in SPLITS}
    notes: dict[str, list[dict[str, str]]] = {split: [] for split in SPLITS}
    lengths, keys, progress = {}, array("Q"), ProgressLog("Prepared %d rows")
    for split, paths in given.items():
        writer = SplitWriter(folder, split, schema)
        for example in (example for path in paths for example in read(Path(path))):
            progress.advance()
            if isinstance(example, LeftOut):
                reports[split].leave_out(example, stop_on_malformed=not sources.skip_bad_rows)
                continue
            name, digest = example.row["id"].encode(errors="replace").decode(), hashlib.sha256(example.content).digest()
            writer.add({**example.row, "id": name}, example.length, digest)
            reports[split].rows_kept += 1
            notes[split] += ({"place": example.place, "id": name, "note": note} for note in example.notes)
            if split == "train":
                keys.append(content_key(sources.seed, digest))
        lengths[split] = writer.close()
    check_reports(reports, [split for split in SPLITS if given[split]], sources.skip_bad_rows)

    if not sources.eval_data:
        np.save(folder / _HELD_OUT, held_out := hold_out(np.array(keys), sources.eval_ratio))
        lengths = {"train": lengths["train"][~held_out], "eval": lengths["train"][held_out]}
    summary = {}
    for split, report in reports.items():
        report.rows_kept, report.lengths = len(lengths[split]), length_statistics(lengths[split])
        if report.rows_kept:
            summary[split] = {**report.as_dict(), "notes": notes[split]}
    if "eval" in summary:
        summary["eval"]["held_out_from_train_data"] = not sources.eval_data
    return summary


def open_splits(folder: Path) -> tuple[PreparedSplit | None, PreparedSplit | None]:
    train, evaluation = (open_split(folder, name) for name in SPLITS)
    if train is None or not (folder / _HELD_OUT).exists():
        return train, evaluation
    held_out = np.load(folder / _HELD_OUT)
    return (_part(train, ~held_out), _part(train, held_out)) if held_out.any() else (train, None)


def _part(split: PreparedSplit, chosen: np.ndarray) -> PreparedSplit:
    fingerprint = hashlib.sha256(split.fingerprint.encode() + chosen.tobytes()).hexdigest()[:32]
    rows = split.rows.select(np.flatnonzero(chosen), keep_in_memory=True)
    return PreparedSplit(rows, split.lengths[chosen], fingerprint)


def log_report(folder: Path) -> None:
    logger.info("Prepared data is in %s", folder)
    report = read_report(folder)
    for split in filter(report.__contains__, SPLITS):
        log_summary(split, report[split])
        if notes := report[split]["notes"]:
            logger.warning(
                "%s: %d note(s) on rows that were kept, all in data_report.json. The first is %s: %s",
                *(split, len(notes), notes[0]["place"], notes[0]["note"]),
            )
