"""Brings a recording's rows from what we wrote last to its new cuts, and keeps what the user has made of them."""

from collections.abc import Mapping
from dataclasses import replace

from data_prep.recordings import clip_names
from data_prep.recordings.ledger import Written
from data_prep.recordings.table import ClipTable, Row

_LEAST_OVERLAP_MILLISECONDS = 100
OVERLAPS_A_CORRECTION = "overlaps a clip that you corrected or deleted"


def merge(
    table: ClipTable, rows: list[Row], before: Mapping[str, Written], now: Mapping[str, Written]
) -> tuple[list[Row], dict[str, Written]]:
    """`rows` are the table's rows for the clips of `before`. Returns the recording's rows, and what to remember."""
    listed = {table.clip(row) for row in rows}
    corrected = {table.clip(row) for row in rows if _is_corrected(table, row, before[table.clip(row)])}
    deleted = before.keys() - listed
    cut_elsewhere = sorted((corrected | deleted) - now.keys())
    outdated = {clip: replace(before[clip], is_outdated=True) for clip in cut_elsewhere}

    remembered = dict(outdated)
    outdated_times = list(map(_times, outdated))
    for clip, written in now.items():
        if any(_overlap(_times(clip), times) for times in outdated_times):
            written = replace(written, doubt="; ".join(filter(None, [written.doubt, OVERLAPS_A_CORRECTION])))
        remembered[clip] = written

    merged = [row for row in rows if table.clip(row) in remembered]
    for row in merged:
        clip = table.clip(row)
        if clip in now:
            _update(table, row, before[clip], remembered[clip])
    added = [row_for(table, clip, remembered[clip]) for clip in now if clip not in before]
    if added:
        merged = sorted(merged + added, key=lambda row: _times(table.clip(row)))
    return merged, remembered


def row_for(table: ClipTable, clip: str, written: Written) -> Row:
    return table.new_row(audio=clip, text=written.text or "", doubt=written.doubt, cut_from=written.cut_from)


def _is_corrected(table: ClipTable, row: Row, written: Written) -> bool:
    is_as_written = (table.cell(row, "text"), table.cell(row, "doubt")) == (written.text, written.doubt)
    return not is_as_written or table.has_own_cells(row)


def _update(table: ClipTable, row: Row, before: Written, now: Written) -> None:
    if table.cell(row, "text") != before.text:
        return
    doubt = table.cell(row, "doubt")
    # An emptied doubt vouches for the text that the user saw, and not for a new one.
    if doubt == before.doubt or (not doubt and now.text != before.text):
        table.set(row, doubt=now.doubt)
    table.set(row, text=now.text or "")


def _times(clip: str) -> clip_names.Times:
    found = clip_names.parse(clip)
    assert found is not None
    return found[1]


def _overlap(first: clip_names.Times, second: clip_names.Times) -> bool:
    return min(first.end, second.end) - max(first.start, second.start) > _LEAST_OVERLAP_MILLISECONDS
