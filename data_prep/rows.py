"""The account of every row that is read: kept, filtered out, or malformed."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainyard.errors import DataError, UserError

logger = logging.getLogger(__name__)
MAX_MALFORMED_ROWS = 100_000
ALSO_EVALUATED = "it is in the evaluation data too; --train_on_eval_data true trains on it"
_LISTED_IN_MESSAGES = 100


@dataclass(frozen=True, slots=True)
class LeftOut:
    place: str
    """`file:line`, or just the file where it has no lines."""
    reason: str
    malformed: bool = True
    """False for a sound row that a filter took out."""
    id: str | None = None
    set_aside: bool = False
    """True for a row that is no loss, such as one of the test part. `--max_left_out_share` does not count it."""

    @classmethod
    def aside(cls, place: str, reason: str, name: str | None = None) -> "LeftOut":
        return cls(place, reason, malformed=False, id=name, set_aside=True)

    @property
    def kind(self) -> str:
        if self.malformed:
            return "malformed"
        return "set aside" if self.set_aside else "filtered"

    @classmethod
    def from_error(cls, error: Exception, place: str, name: str | None = None) -> "LeftOut":
        """A file's reader names the line itself, as `file:line: reason`."""
        named = re.fullmatch(r"(.+?:[0-9]+): (.*)", str(error), re.DOTALL)
        return cls(named[1], named[2], id=name) if named else cls(place, str(error).removeprefix(f"{place}: "), id=name)


class BadRow(Exception):
    """Raised where the reason is known, and caught where the place is."""


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """For a script with one input, which has no rows to leave out. `place` names the option or the file."""
    try:
        yield
    except BadRow as error:
        raise UserError(f"{place}: {error}") from None


@dataclass
class SplitReport:
    left_out: list[LeftOut] = field(default_factory=list)
    rows_kept: int = 0
    lengths: dict[str, Any] = field(default_factory=dict)
    _malformed: int = 0

    def leave_out(self, row: LeftOut, stop_on_malformed: bool) -> None:
        self.left_out.append(row)
        self._malformed += row.malformed
        if stop_on_malformed and row.malformed and self._malformed == 1:  # the whole list may be minutes away
            logger.warning("%s: %s. Looking for more malformed rows", row.place, row.reason)
        if stop_on_malformed and self._malformed >= MAX_MALFORMED_ROWS:
            raise_on_malformed({"data": self})

    def as_dict(self) -> dict[str, Any]:
        rows = [{"place": row.place, "id": row.id, "reason": row.reason, "kind": row.kind} for row in self.left_out]
        read = self.rows_kept + len(rows)
        return {"rows_read": read, "rows_kept": self.rows_kept, "lengths": self.lengths, "left_out": rows}


def length_statistics(lengths: np.ndarray) -> dict[str, float]:
    if len(lengths) == 0:
        return {}
    spread = {"mean": float(lengths.mean()), "median": float(np.median(lengths))}
    return {"min": int(lengths.min()), **spread, "max": int(lengths.max()), "total": int(lengths.sum())}


def _listed(rows: list[LeftOut]) -> str:
    lines = [f"\n  {row.place}: {row.reason}" for row in rows[:_LISTED_IN_MESSAGES]]
    more = len(rows) - len(lines)
    return "".join(lines) + (f"\n  and {more} more, all in data_report.json" if more else "")


def raise_on_malformed(reports: dict[str, SplitReport]) -> None:
    # The same file may be given for both splits.
    if rows := list(dict.fromkeys(row for report in reports.values() for row in report.left_out if row.malformed)):
        raise DataError(
            f"{len(rows)} malformed row(s). Mend them, or leave them out with --on_bad_rows skip:{_listed(rows)}",
            {name: report.as_dict() for name, report in reports.items()},
        )


def raise_on_empty(split: str, reports: dict[str, SplitReport]) -> None:
    if reports[split].rows_kept == 0:
        left_out = reports[split].left_out
        raise DataError(
            f"--{split}_data has no usable row{':' if left_out else ''}{_listed(left_out)}",
            {name: report.as_dict() for name, report in reports.items()},
        )


def check_reports(reports: dict[str, SplitReport], given_splits: Iterable[str], skip_bad_rows: bool) -> None:
    if not skip_bad_rows:
        raise_on_malformed(reports)
    for split in given_splits:
        raise_on_empty(split, reports)


def log_summary(split: str, report: dict[str, Any]) -> None:
    lengths = report["lengths"] or {"min": 0, "max": 0, "mean": 0}
    logger.info(
        "%s: %d of %d rows kept; lengths %d to %d, mean %.1f",
        *(split, report["rows_kept"], report["rows_read"], lengths["min"], lengths["max"], lengths["mean"]),
    )
    if left_out := report["left_out"]:
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(row["kind"] for row in left_out).items())
        first = left_out[0]
        logger.warning(
            "%s: left out %d row(s) (%s), all named in data_report.json. The first is %s: %s",
            *(split, len(left_out), kinds, first["place"], first["reason"]),
        )
    if notes := report.get("notes"):
        logger.warning(
            "%s: %d note(s) on rows that were kept, all in data_report.json. The first is %s: %s",
            *(split, len(notes), notes[0]["place"], notes[0]["note"]),
        )
