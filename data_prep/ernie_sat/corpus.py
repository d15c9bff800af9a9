"""Reads a corpus as recordings, each with its alignment or its transcript."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from data_prep.cache import Watch, ignore
from data_prep.data_warnings import collecting_warnings, warn
from data_prep.ernie_sat import textgrid
from data_prep.ernie_sat.alignment import Timed
from data_prep.ernie_sat.pairing import DURATIONS, Alignments, Stored
from data_prep.folders import files_below
from data_prep.rows import BadRow, LeftOut
from data_prep.speech import kaldi
from data_prep.speech.audio import Clip
from data_prep.speech.audio_finder import is_audio, is_file
from data_prep.speech.corpus import read_all_parts, read_corpus, read_tables_of
from data_prep.speech.corpus_parts import into_splits
from data_prep.speech.doubts import without_doubtful
from data_prep.speech.folder_account import FolderAccount, file_of
from data_prep.speech.folder_plan import part_in_path
from data_prep.speech.reading import Reading
from data_prep.speech.transcripts import preferred_twin
from data_prep.speech.utterance import Utterance
from trainyard import data_rules
from trainyard.errors import DataError

Rows = Iterable[Utterance | LeftOut]


@dataclass
class Recording:
    place: str
    id: str
    audio: Clip
    alignment: Stored | str
    """Where its alignment is, or else the transcript that it is to be aligned with."""
    split: str | None = None


def parse_durations(line: str) -> list[Timed]:
    cells = unicodedata.normalize("NFC", line).split("|", 2)
    items = cells[-1].split()
    phones = items[::2]
    frames = items[1::2]
    if len(cells) < 3 or len(phones) != len(frames) or not all(re.fullmatch("[0-9]{1,9}", each) for each in frames):
        raise BadRow("expected `utterance|speaker|phone frames phone frames ...`")
    return [Timed(phone, int(count)) for phone, count in zip(phones, frames, strict=True)]


class CorpusReader:
    """`elsewhere` names folders of TextGrids or files of durations, which win over those among the data."""

    def __init__(self, elsewhere: Sequence[str], watch: Watch) -> None:
        self._watch = watch
        self._files_elsewhere = list(_named(elsewhere, watch))
        self._elsewhere = Alignments(self._files_elsewhere, watch) if elsewhere else None

    def read(self, source: Path, reading: Reading) -> Iterator[Recording | LeftOut]:
        if source.is_dir():
            return self._read_folder(source, reading)
        if source.suffix.lower() == textgrid.SUFFIX:
            raise DataError(f"{source} is one TextGrid. Give the folder that holds the audio and the TextGrids")
        if source.name.lower().endswith(DURATIONS):
            return self._read_durations(source, reading)
        return self._read_table(source, reading)

    def warn_of_unused_alignments(self) -> None:
        """Those that lie elsewhere may serve both splits, so this comes after all the data is read."""
        for stored in self._elsewhere.unused() if self._elsewhere else ():
            warn(stored.place, "this alignment is not used: no recording of its name is in the data")

    def _read_table(self, source: Path, reading: Reading) -> Iterator[Recording | LeftOut]:
        if self._elsewhere is None:
            return _with_transcripts(read_corpus([str(source)], self._watch, reading=reading), self._watch)
        read = partial(read_all_parts, source, reading=reading)
        return self._with_alignments(source, reading, read, self._elsewhere, self._watch)

    def _read_durations(self, source: Path, reading: Reading) -> Iterator[Recording | LeftOut]:
        root = source.parent
        read = _rows_of_folder(root, list(files_below(root, self._watch)), reading)
        alignments = self._elsewhere or Alignments([source], self._watch)
        return self._with_alignments(root, reading, read, alignments, self._watch)

    def _read_folder(self, root: Path, reading: Reading) -> Iterator[Recording | LeftOut]:
        account = FolderAccount(root, self._watch)
        files = list(files_below(root, self._watch))
        alignments = self._elsewhere or Alignments(filter(_is_alignment, files), account.watch)
        if not alignments:
            yield from _with_transcripts(read_corpus([str(root)], self._watch, reading=reading), self._watch)
            return
        for file in self._files_elsewhere:
            account.watch(file)
        read = _rows_of_folder(root, files, reading)
        for row in self._with_alignments(root, reading, read, alignments, account.watch):
            account.add_row(row.place, row.audio if isinstance(row, Recording) else None)
            yield row
        account.report()

    def _with_alignments(
        self, source: Path, reading: Reading, read: Callable[[Watch], Rows], alignments: Alignments, watch: Watch
    ) -> Iterator[Recording | LeftOut]:
        yield from alignments.unreadable
        with collecting_warnings():  # They come again in the second pass.
            alignments.expect(_name_and_folder(row) for row in read(ignore) if isinstance(row, Utterance))

        def use_up_alignment(row: Utterance) -> None:
            _paired(row, alignments, watch)

        rows = into_splits(reading.entry(source), read(watch), partial(read, ignore), use_up_alignment)
        reported = set()
        for row in without_doubtful(source, rows, needs_text=False):
            if isinstance(row, LeftOut):
                reported.add(str(row.id).rpartition("/")[2])
                yield row
            else:
                yield _paired(row, alignments, watch)
        if alignments is not self._elsewhere:
            for unused in alignments.unused():
                if unused.id in reported:
                    yield LeftOut.aside(unused.place, "its recording is left out", unused.id)
                else:
                    yield unused


def _is_alignment(path: Path) -> bool:
    return path.suffix.lower() == textgrid.SUFFIX or path.name.lower() == DURATIONS


def _named(paths: Sequence[str], watch: Watch) -> Iterator[Path]:
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
            continue
        found = list(filter(_is_alignment, files_below(path, watch)))
        if not found:
            raise DataError(f"--alignments: {path} holds no TextGrid or {DURATIONS}")
        yield from found


def _rows_of_folder(root: Path, files: list[Path], reading: Reading) -> Callable[[Watch], Rows]:
    """An alignment holds the words, so only a Kaldi folder's index is needed, for its names and its segments."""
    if kaldi.is_kaldi_folder(root):
        index = root / kaldi.RECORDINGS if (root / kaldi.RECORDINGS).is_file() else root / kaldi.TOKENS
        return partial(read_all_parts, index, reading=reading)
    return partial(_as_tables_mark_them, root, files, reading)


def _as_tables_mark_them(root: Path, files: list[Path], reading: Reading, watch: Watch) -> Rows:
    """The folder's recordings. Where a table gives one a part or a doubt, it takes that row's place."""
    marked: dict[str, Utterance] = {}
    if not data_rules.is_earlier_run():
        # A table that is not one of clips says nothing about them.
        with collecting_warnings(), suppress(DataError):
            for row in read_tables_of(root, files, watch, reading):
                if isinstance(row, LeftOut) or not (row.audio and isinstance(row.audio.source, Path)):
                    continue
                table = Path(file_of(row.place))
                if row.part or row.doubt or (table.is_relative_to(root) and part_in_path(table, root)):
                    marked.setdefault(os.path.abspath(row.audio.source), row)  # noqa: PTH100 (links stay)
    for row in _audio_files(root, files):
        listed = marked.get(os.path.abspath(row.place))  # noqa: PTH100
        if listed and isinstance(row, Utterance):
            watch(Path(row.place))
            yield replace(row, place=listed.place, part=listed.part, doubt=listed.doubt)
        else:
            yield row


def _audio_files(root: Path, files: list[Path]) -> Iterator[Utterance | LeftOut]:
    recordings = [file for file in files if is_audio(file.name)]
    present = set(recordings)
    for file in recordings:
        name = file.relative_to(root).with_suffix("").as_posix()
        twin = preferred_twin(file)
        if twin and twin in present:
            yield LeftOut.aside(str(file), f"the same utterance is taken from {twin.name}", name)
        else:
            yield Utterance(str(file), name, "", Clip(file))


def _with_transcripts(rows: Rows, watch: Watch) -> Iterator[Recording | LeftOut]:
    for row in rows:
        if isinstance(row, LeftOut):
            yield row
            continue
        if row.audio is None:
            yield LeftOut(row.place, "there is no audio", id=row.id)
            continue
        if isinstance(row.audio.source, Path):
            watch(row.audio.source)
            if is_file(Path(f"{row.audio.source.parent / row.audio.source.stem}.TextGrid")):
                warn(row.place, "the TextGrid beside the recording is not used. To use it, give --alignments")
        yield Recording(row.place, row.id, row.audio, row.text, row.split)


def _name_and_folder(row: Utterance) -> tuple[str, Path]:
    """A list may give a recording's whole path as its id."""
    name = row.id.rpartition("/")[2]
    if is_audio(name):
        name = name.rpartition(".")[0]
    if row.audio and isinstance(row.audio.source, Path):
        return name, row.audio.source.parent
    return name, Path()


def _paired(row: Utterance, alignments: Alignments, watch: Watch) -> Recording | LeftOut:
    if row.audio is None:
        return LeftOut(row.place, "there is no audio", id=row.id)
    if isinstance(row.audio.source, Path):
        watch(row.audio.source)
    name, folder = _name_and_folder(row)
    try:
        stored = alignments.take(name, folder)
    except BadRow as error:
        # Upstream's alignments of VCTK leave out the speakers who have only the first microphone.
        is_expected = name.endswith("_mic1") and alignments.name_for(name) is None
        return LeftOut(row.place, str(error), malformed=not is_expected, id=row.id, set_aside=is_expected)
    return Recording(stored.place, row.id, row.audio, stored, row.split)
