"""The last step of every model's preparation: writes the training and evaluation split, and accounts for each row."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data_prep.prepared import HELD_OUT, SPLITS, WITHDRAWN, SplitWriter
from data_prep.preparing import Report
from data_prep.rows import LeftOut, SplitReport, check_reports, length_statistics


class Splits:
    """Rows must be added in the order of the data, which the fingerprints and so every stored run depend on."""

    def __init__(self, folder: Path, schema: pa.Schema, skip_bad_rows: bool) -> None:
        self._folder = folder
        self._skip_bad_rows = skip_bad_rows
        self._writers = {split: SplitWriter(folder, split, schema) for split in SPLITS}
        self._reports = {split: SplitReport() for split in SPLITS}
        self._notes: dict[str, list[dict[str, str]]] = {split: [] for split in SPLITS}
        self._withdrawn: list[int] = []
        self.lengths: dict[str, np.ndarray] = {}
        """Of each split's examples, once it is closed."""

    def leave_out(self, split: str, row: LeftOut) -> None:
        self._reports[split].leave_out(row, stop_on_malformed=not self._skip_bad_rows)

    def note(self, split: str, place: str, name: str, note: str) -> None:
        """For a row that is kept, but was mended or is odd."""
        self._notes[split].append({"place": place, "id": name, "note": note})

    def add(self, split: str, row: dict[str, Any], length: int, content: object) -> None:
        """`content` is what training learns from the row. It goes into the split's fingerprint."""
        self._writers[split].add(row, length, content)
        self._reports[split].rows_kept += 1

    def add_table(self, split: str, examples: pa.Table, lengths: np.ndarray, contents: Iterable[bytes]) -> None:
        """Adds many examples at once. A row may give several, so the caller counts the rows with `count_rows`."""
        self._writers[split].add_table(examples, lengths, contents)

    def count_rows(self, split: str, rows_kept: int) -> None:
        self._reports[split].rows_kept += rows_kept

    def withdraw(self, position: int, row: LeftOut) -> None:
        """Leaves out a row that was added for training. It cannot go with a `held_out` mask."""
        self._withdrawn.append(position)
        self._reports["train"].rows_kept -= 1
        self.leave_out("train", row)

    def check_so_far(self, usable_rows: Mapping[str, int]) -> None:
        """Stops before the costly step if a row was malformed, or if one of these splits has no usable row."""
        reports = {
            split: replace(report, rows_kept=usable_rows.get(split, 0)) for split, report in self._reports.items()
        }
        check_reports(reports, usable_rows, self._skip_bad_rows)

    def close(self, given: Collection[str], held_out: np.ndarray | None = None) -> Report:
        """Checks the rows once more, and returns each split's report.

        `given` are the splits that the user named files for. `held_out` is a mask over the rows that were added for
        training. Those rows stay in that file, and are picked out when it is opened.
        """
        self.lengths = {split: writer.close() for split, writer in self._writers.items()}
        check_reports(self._reports, given, self._skip_bad_rows)
        if self._withdrawn:
            withdrawn = np.zeros(len(self.lengths["train"]), dtype=bool)
            withdrawn[self._withdrawn] = True
            np.save(self._folder / WITHDRAWN, withdrawn)
            self.lengths["train"] = self.lengths["train"][~withdrawn]
        if held_out is not None:
            np.save(self._folder / HELD_OUT, held_out)
            all_lengths = self.lengths["train"]
            self.lengths = {"train": all_lengths[~held_out], "eval": all_lengths[held_out]}
            for split, report in self._reports.items():
                report.rows_kept = len(self.lengths[split])
        summary = {}
        for split, report in self._reports.items():
            if report.rows_kept or report.left_out:
                report.lengths = length_statistics(self.lengths[split])
                summary[split] = {**report.as_dict(), "notes": self._notes[split]}
        if "eval" in summary:
            summary["eval"]["held_out_from_train_data"] = "eval" not in given
        return summary


def storable(name: str) -> str:
    """A file name that is not UTF-8 reaches Python with lone surrogates, which Arrow refuses."""
    return name.encode(errors="replace").decode()
