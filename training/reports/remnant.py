"""Stops a run whose filters, limits and doubts have left only a remnant of the data."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from trainyard.errors import DataError

_REASONS_SHOWN = 3


def check_enough_is_kept(report: Mapping[str, Any], max_share: float) -> None:
    """Malformed rows do not count, since `--on_bad_rows` decides on them, nor do rows that are set aside."""
    splits = {split: report[split] for split in ("train", "eval") if "left_out" in report.get(split, {})}
    sources: dict[str, list[Mapping[str, Any]]] = {}
    for split, account in splits.items():
        sources.setdefault("train" if account.get("held_out_from_train_data") else split, []).append(account)

    for split, accounts in sources.items():
        filtered = [row for account in accounts for row in account["left_out"] if row["kind"] == "filtered"]
        total = len(filtered) + sum(account["rows_kept"] for account in accounts)
        if len(filtered) > math.ceil(round(max_share * total, 6)):
            enough = math.ceil(100 * len(filtered) / total) / 100
            raise DataError(
                f"{len(filtered)} of the {total} rows of --{split}_data would be left out, which is more than "
                f"{max_share:.0%}. Mend the cause, or accept it with --max_left_out_share {enough}. "
                f"data_report.json names them all:{_commonest(filtered)}",
                dict(report),
            )


def _commonest(rows: list[Mapping[str, Any]]) -> str:
    """An example of each common reason. Reasons that differ only in their numbers are one."""
    kinds = [re.sub(r"[0-9][0-9.,]*", "", row["reason"]) for row in rows]
    lines = []
    for kind, count in Counter(kinds).most_common(_REASONS_SHOWN):
        row = rows[kinds.index(kind)]
        others = f" (and {count - 1} more like it)" if count > 1 else ""
        lines.append(f"\n  {row['place']}: {row['reason']}{others}")
    return "".join(lines)
