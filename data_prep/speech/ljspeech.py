"""LJSpeech's layout: lines of `id|text` or `id|text|normalized text`, and the audio in `wavs/`."""

import os
import re
from pathlib import Path

from data_prep import tables
from data_prep.cache import Watch
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import AUDIO_SUFFIXES, Clip
from data_prep.speech.utterance import TEXT_COLUMNS, Utterance, Utterances, audio_path
from trainyard.errors import DataError

_FIRST_COLUMN_NAMES = ("id", "name", "file", "filename", "file_name", "utt")
_RESAVED_AS_CSV = re.compile(r'(,,|;;)$|," [^"]*""')  # padded to the widest row, or a quoted cell after a comma
_QUOTED_BY_A_CSV_WRITER = re.compile(r'"[^"]*(""[^"]*)+"')


def read_ljspeech(path: Path, watch: Watch) -> Utterances:
    watch(path.parent / "wavs")  # where a missing clip would turn up
    in_body, text_column = False, None
    for entry in tables.checked_lines(path):
        if isinstance(entry, LeftOut):
            yield entry
            continue
        number, line = entry
        place, cells = f"{path}:{number}", _cells(line)
        if not any(cells):
            continue
        audio = _audio_file(cells[0], path.parent)
        if not in_body and not os.path.isfile(audio):  # noqa: PTH113 (it never raises)
            if not any(cells[1:]):
                continue  # a title
            if tables.plain_name(cells[0]) in _FIRST_COLUMN_NAMES:
                text_column = _text_column(cells, place)
                continue
        in_body = True
        try:
            if _RESAVED_AS_CSV.search(line):
                raise BadRow("a spreadsheet has saved this as CSV and changed the text. Save it with | between cells")
            yield Utterance(place, cells[0], _text(cells, text_column), Clip(audio))
        except BadRow as error:
            yield LeftOut(place, str(error), id=cells[0][:200])


def _cells(line: str) -> list[str]:
    """The format has no quoting, and its texts do begin with quotes. Only a CSV writer's sure traces are undone."""
    cells = [cell.strip() for cell in line.split("|")]
    if cells[0].startswith('"'):
        return [cell.strip() for cell in tables.split_cells(line, "|")]
    return [cell[1:-1].replace('""', '"') if _QUOTED_BY_A_CSV_WRITER.fullmatch(cell) else cell for cell in cells]


def _text_column(header: list[str], place: str) -> int:
    names = [tables.plain_name(cell) for cell in header]
    normalized = [index for index, name in enumerate(names) if name.startswith("normali")]
    if columns := normalized or [index for index, name in enumerate(names) if name in TEXT_COLUMNS]:
        return columns[0]
    raise DataError(f"{place}: no column is named `text`")


def _text(cells: list[str], column: int | None) -> str:
    if column is not None:
        return "".join(cells[column : column + 1])
    if len(cells) < 2 or any(cells[3:]):
        raise BadRow(f"expected `id|text` or `id|text|normalized text`, found {len(cells)} cell(s)")
    written, normalized = cells[1], "".join(cells[2:3])
    is_number = normalized != written and re.fullmatch(r"[0-9.]+", normalized)
    if normalized and (is_number or len(normalized) < len(written) / 2):
        raise BadRow(f"{normalized!r} is not the normalized text. Name the columns in a first line: id|text|speaker")
    return normalized or written


def _audio_file(name: str, folder: Path) -> Path:
    suffixes = [""] if name.lower().endswith(AUDIO_SUFFIXES) else [*AUDIO_SUFFIXES, ".WAV"]
    name = name.replace("\x00", "").replace("://", ":/")[:200]
    candidates = (audio_path(name + suffix, parent) for parent in (folder / "wavs", folder) for suffix in suffixes)
    return next(filter(os.path.isfile, candidates), folder / "wavs" / (name + suffixes[0]))
