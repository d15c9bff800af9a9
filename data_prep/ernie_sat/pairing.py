"""Decides which alignment belongs to which recording."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from data_prep import tables
from data_prep.cache import Watch
from data_prep.ernie_sat import textgrid
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.transcripts import without_microphone

DURATIONS = "durations.txt"
_COMPARED_FOLDERS = 3


@dataclass
class Stored:
    """Where an alignment is: a TextGrid, or a line of `durations.txt`."""

    path: Path
    folder_name: str
    """The name of the TextGrid's folder, or the line's speaker."""
    line: tuple[int, str] | None = None
    is_used: bool = False

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line[0] if self.line else 1}"

    @property
    def folder(self) -> Path:
        """A line counts as lying in its speaker's folder."""
        return self.path.parent / self.folder_name if self.line else self.path.parent


class Alignments:
    """An alignment has its recording's name. Where speakers share names, their folders decide."""

    def __init__(self, files: Iterable[Path], watch: Watch) -> None:
        self._by_name: dict[str, list[Stored]] = defaultdict(list)
        self.unreadable: list[LeftOut] = []
        for path in files:
            watch(path)
            if path.suffix.lower() == textgrid.SUFFIX:
                self._by_name[path.stem].append(Stored(path, path.parent.name))
            else:
                self._add_lines(path)
        self._speakers = {stored.folder_name for stored in self._all()}
        self._folders = {stored.folder for stored in self._all()}
        self.expect([])

    def _add_lines(self, path: Path) -> None:
        for entry in tables.checked_lines(path):
            if isinstance(entry, LeftOut):
                self.unreadable.append(entry)
                continue
            number, line = entry
            name, *others = (cell.strip() for cell in line.split("|", 2))
            if name and others:
                self._by_name[name].append(Stored(path, others[0], (number, line)))
            elif line.strip("| \t"):
                self.unreadable.append(LeftOut(f"{path}:{number}", "expected `utterance|speaker|phones`"))

    def _all(self) -> Iterator[Stored]:
        return itertools.chain.from_iterable(self._by_name.values())

    def __bool__(self) -> bool:
        return bool(self._by_name or self.unreadable)

    def name_for(self, name: str) -> str | None:
        """The name that a recording's alignment has. VCTK's alignments lack the microphone's suffix."""
        return next((each for each in (name, without_microphone(name)) if each in self._by_name), None)

    def expect(self, recordings: Iterable[tuple[str, Path]]) -> None:
        """Learns each recording's name and folder beforehand, so that the first cannot take another's alignment."""
        self._rivals: dict[str, list[Path]] = defaultdict(list)
        self._recording_speakers = set()
        self._contests: dict[str, _Contest] = {}
        for name, folder in recordings:
            self._recording_speakers.add(folder.name)
            self._rivals[self.name_for(name) or name].append(folder)

    def take(self, name: str, folder_name: str | Path) -> Stored:
        """`folder_name` is the recording's folder, or just its name."""
        folder = Path(folder_name)
        key = self.name_for(name)
        if key is None:
            raise BadRow(f"there is no {name}.TextGrid, nor a line for it in {DURATIONS}")
        contest = self._contests.get(key) or _Contest(self._by_name[key], self._rivals.get(key, []))
        if len(self._rivals.get(key, [])) > 1:
            self._contests[key] = contest
        stored = contest.closest_to(folder)

        if stored.folder_name != folder.name:
            # The alignments are sorted by speaker, and this one is filed under somebody else.
            has_own_folder = stored.folder.parent / folder.name in self._folders
            if has_own_folder or stored.folder_name in self._recording_speakers:
                raise BadRow(f"its only alignment, {stored.place}, is {stored.folder_name}'s and not {folder.name}'s")
        stored.is_used = True
        return stored

    def unused(self) -> Iterator[LeftOut]:
        for name, group in self._by_name.items():
            for stored in group:
                if not stored.is_used:
                    yield LeftOut(stored.place, self._why_unused(name), malformed=False, id=name)

    def _why_unused(self, name: str) -> str:
        if name in self._rivals:
            return "no recording of this name is known to be its own"
        return "no audio file of this name"


class _Contest:
    """The alignments and the recordings that share one name. Those whose folders agree the furthest are a pair."""

    def __init__(self, alignments: list[Stored], recording_folders: list[Path]) -> None:
        self._alignments: dict[Hashable, list[Stored]] = defaultdict(list)
        self._recordings: dict[Hashable, list[Path]] = defaultdict(list)
        for stored in alignments:
            for key in _closeness_keys(stored.folder):
                self._alignments[key].append(stored)
        for folder in dict.fromkeys(recording_folders):
            for key in _closeness_keys(folder):
                self._recordings[key].append(folder)

    def closest_to(self, folder: Path) -> Stored:
        key = next(key for key in _closeness_keys(folder) if key in self._alignments)
        first, *others = self._alignments[key][:2]
        if others:
            raise BadRow(f"it has two alignments, {first.place} and {others[0].place}. Choose with --alignments")
        rival = next((other for other in self._recordings[key] if other != folder), None)
        if rival is not None:
            raise BadRow(f"its only alignment, {first.place}, may be that of the recording of this name in {rival}")
        return first


def _closeness_keys(folder: Path) -> list[Hashable]:
    """The folder itself, and then ever shorter ends of its path, down to the empty one that all folders share."""
    ends = [folder.parts[-count:] for count in range(_COMPARED_FOLDERS, 0, -1)]
    return list(dict.fromkeys([folder, *ends, ()]))
