"""Prepares data whose rows each become one example on their own: one streaming pass, then the split."""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data_prep.holdout import content_key, hold_out
from data_prep.prepared import HELD_OUT, SPLITS, SplitWriter
from data_prep.preparing import Report, Sources
from data_prep.rows import LeftOut, ProgressLog, SplitReport, check_reports, length_statistics
from trainyard.errors import DataError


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


def write_splits(
    folder: Path, schema: pa.Schema, sources: Sources, read: Callable[[Path], Iterable[Example | LeftOut]]
) -> Report:
    """Held-out rows stay in the training file, and a mask picks them."""
    given = sources.by_split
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
        np.save(folder / HELD_OUT, held_out := hold_out(np.array(keys), sources.eval_ratio))
        lengths = {"train": lengths["train"][~held_out], "eval": lengths["train"][held_out]}
    summary = {}
    for split, report in reports.items():
        report.rows_kept, report.lengths = len(lengths[split]), length_statistics(lengths[split])
        if report.rows_kept:
            summary[split] = {**report.as_dict(), "notes": notes[split]}
    if "eval" in summary:
        summary["eval"]["held_out_from_train_data"] = not sources.eval_data
    return summary
