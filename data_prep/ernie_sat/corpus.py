"""Pairs each recording with its alignment or transcript, or reads one of upstream's dumps."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.cache import Watch
from data_prep.ernie_sat import textgrid
from data_prep.ernie_sat.alignment import Timed
from data_prep.folders import files_below
from data_prep.rows import BadRow, LeftOut
from data_prep.speech import kaldi
from data_prep.speech.audio import Clip
from data_prep.speech.corpus import read_corpus
from data_prep.speech.loose_files import is_audio
from data_prep.speech.utterance import Utterance
from trainyard.errors import DataError
from trainyard.text_files import read_lines

DURATIONS = "durations.txt"


@dataclass
class Stored:
    """Where an alignment is: a TextGrid, or a line of `durations.txt`."""

    path: Path
    folder_name: str
    line: tuple[int, str] | None = None
    is_used: bool = False

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line[0] if self.line else 1}"


@dataclass
class Recording:
    place: str
    id: str
    audio: Clip
    alignment: Stored | str
    """Or the transcript."""


def parse_durations(line: str) -> list[Timed]:
    cells = unicodedata.normalize("NFC", line).split("|", 2)
    items = cells[-1].split()
    if len(cells) < 3 or len(items) % 2 or not all(re.fullmatch("[0-9]{1,9}", item) for item in items[1::2]):
        raise BadRow("expected `utterance|speaker|phone frames phone frames ...`")
    return [Timed(phone, int(frames)) for phone, frames in zip(items[::2], items[1::2], strict=True)]


class Alignments:
    """By the utterance's name. Where speakers share names, the speaker's folder decides."""

    def __init__(self, files: Iterable[Path], watch: Watch) -> None:
        self._by_name: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
        self.unreadable: list[LeftOut] = []
        for path in files:
            watch(path)
            if path.suffix.lower() == textgrid.SUFFIX:
                self._by_name[path.stem][path.parent.name].append(Stored(path, path.parent.name))
                continue
            for number, line in read_lines(path):
                name, *others = (cell.strip() for cell in line.split("|", 2))
                if others and name:
                    self._by_name[name][others[0]].append(Stored(path, others[0], (number, line)))
                elif line.strip("| \t"):
                    self.unreadable.append(LeftOut(f"{path}:{number}", "expected `utterance|speaker|phones`"))

    def __bool__(self) -> bool:
        return bool(self._by_name or self.unreadable)

    def take(self, name: str, folder_name: str) -> Stored:
        by_folder = self._by_name.get(name) or self._by_name.get(name.removesuffix("_mic2")) or {}  # VCTK's
        found = by_folder.get(folder_name) or [stored for group in by_folder.values() for stored in group]
        if not found:
            raise BadRow(f"there is no {name}.TextGrid, nor a line for it in {DURATIONS}")
        if len(found) > 1:
            raise BadRow(f"it has two alignments, {found[0].place} and {found[1].place}. Choose with --alignments")
        if found[0].is_used and found[0].folder_name != folder_name and len(by_folder) == 1:
            raise BadRow(f"another recording of this name has taken {found[0].place}")
        found[0].is_used = True
        return found[0]

    def unused(self) -> Iterator[LeftOut]:
        for name, by_folder in self._by_name.items():
            for stored in (stored for group in by_folder.values() for stored in group if not stored.is_used):
                yield LeftOut(stored.place, "no audio file of this name", malformed=False, id=name)


def _is_alignment(path: Path) -> bool:
    return path.suffix.lower() == textgrid.SUFFIX or path.name.lower() == DURATIONS


def read_recordings(source: Path, elsewhere: Sequence[str], watch: Watch) -> Iterator[Recording | LeftOut]:
    """`elsewhere` names TextGrid folders or files of durations, which win over those among the data."""
    if source.is_file() and source.suffix.lower() == textgrid.SUFFIX:
        raise DataError(f"{source} is one TextGrid. Give the folder that holds the audio and the TextGrids")
    is_durations = source.name.lower().endswith(DURATIONS) and source.is_file()
    root = source.parent if is_durations else source
    files = list(files_below(root, watch)) if root.is_dir() else []
    own = [source] if is_durations else list(filter(_is_alignment, files))
    alignments = Alignments(_named(elsewhere, watch) if elsewhere else own, watch)
    yield from alignments.unreadable

    rows: Iterable[Utterance | LeftOut]
    if alignments and root.is_dir() and not kaldi.is_kaldi_folder(root):
        audio = [file for file in files if is_audio(file.name) and not file.stem.endswith("_mic1")]
        rows = (
            Utterance(str(file), file.relative_to(root).with_suffix("").as_posix(), "", Clip(file)) for file in audio
        )
    else:
        rows = read_corpus([str(source)], watch)
    for row in rows:
        yield row if isinstance(row, LeftOut) else _paired(row, alignments, watch)
    if not elsewhere:  # those may belong to the other split
        yield from alignments.unused()


def _named(paths: Sequence[str], watch: Watch) -> Iterator[Path]:
    for path in map(Path, paths):
        if not (found := list(filter(_is_alignment, files_below(path, watch))) if path.is_dir() else [path]):
            raise DataError(f"--alignments: {path} holds no TextGrid or {DURATIONS}")
        yield from found


def _paired(row: Utterance, alignments: Alignments, watch: Watch) -> Recording | LeftOut:
    if row.audio is None:
        return LeftOut(row.place, "there is no audio", id=row.id)
    file = row.audio.source if isinstance(row.audio.source, Path) else None
    if file:
        watch(file)
    if not alignments:
        return Recording(row.place, row.id, row.audio, row.text)
    try:
        stored = alignments.take(row.id.rpartition("/")[2], file.parent.name if file else "")
    except BadRow as error:
        return LeftOut(row.place, str(error), id=row.id)
    return Recording(stored.place, row.id, row.audio, stored)
