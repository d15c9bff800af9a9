"""Finds each recording's transcript in a folder: beside it, in a tree of texts, or on a line of a list."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep import tables
from data_prep.cache import Watch
from data_prep.data_warnings import warn
from data_prep.rows import LeftOut
from data_prep.speech.audio_finder import is_audio

SUFFIXES = (".normalized.txt", ".txt", ".lab")
"""In the order of preference. The first is LibriTTS's."""

LIST_NAME = re.compile(r".*\.trans\.txt|content\.txt|prompts\.txt|.*transcripts?.*\.txt", re.IGNORECASE)
"""Files of `name words` lines, as LibriSpeech, AISHELL-3, VIVOS, MLS and AISHELL-1 call them."""

_TEXT_FOLDER = re.compile(r"txts?|texts?|labs?|labels?|trans|transcripts?|transcriptions?", re.IGNORECASE)
_MICROPHONE = re.compile(r"_mic[12]$")  # VCTK has each utterance from two microphones.
_CHARACTER_AND_PINYIN = re.compile(r"([\u3400-\u9fff]{1,2})\s+[a-zü]+[1-5](?:\s+|$)")


@dataclass
class Line:
    """A transcript on a line of a list."""

    path: Path
    number: int
    text: str
    problem: str | None = None

    @property
    def place(self) -> str:
        return f"{self.path}:{self.number}"


def without_microphone(name: str) -> str:
    return _MICROPHONE.sub("", name)


def preferred_twin(recording: Path) -> Path | None:
    """The file that VCTK's second microphone would have made of a recording by its first, which hums."""
    if not recording.stem.endswith("_mic1"):
        return None
    return recording.with_stem(f"{without_microphone(recording.stem)}_mic2")


class Transcripts:
    def __init__(self, root: Path, files: Sequence[Path], watch: Watch) -> None:
        self.recordings = [file for file in files if is_audio(file.name)]
        self.by_recording: dict[Path, Path | Line] = {}
        self.disputed: dict[Path, str] = {}
        """Why a recording that has a transcript of its name cannot be sure of it."""
        self.stray_lines: list[LeftOut] = []
        self.lists: set[Path] = set()

        texts = [file for file in files if file.name.lower().endswith(SUFFIXES)]
        self._find_beside(texts)
        taken = {found for found in self.by_recording.values() if isinstance(found, Path)}
        texts = [file for file in texts if file not in taken]
        if texts and len(self.by_recording) < len(self.recordings):
            self._find_in_trees(root, texts)
            self._find_in_lists([file for file in texts if LIST_NAME.fullmatch(file.name)], watch)

    def _lacking(self) -> list[Path]:
        return [recording for recording in self.recordings if recording not in self.by_recording]

    def _find_beside(self, texts: Sequence[Path]) -> None:
        """Letter case does not matter, unless it is all that tells two recordings apart."""
        by_lower_case: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for text in texts:
            by_lower_case[text.parent, text.name.lower()].append(text)
        stems = {(recording.parent, recording.stem) for recording in self.recordings}

        def candidates(recording: Path) -> Iterator[Path]:
            folder = recording.parent
            stem = recording.stem
            for name in (*(stem + suffix for suffix in SUFFIXES), f"{recording.name}.txt"):
                for text in by_lower_case.get((folder, name.lower()), ()):
                    own_stem = text.name[: len(stem)]
                    if own_stem == stem or (folder, own_stem) not in stems:
                        yield text

        for recording in self.recordings:
            found = next(candidates(recording), None)
            if found:
                self.by_recording[recording] = found

    def _find_in_trees(self, root: Path, texts: Sequence[Path]) -> None:
        """`txt/anna/1.txt` belongs to `wav48/anna/1.wav`, or to `anna/1.wav`."""
        by_position: dict[tuple[tuple[str, ...], tuple[str, ...], str], Path] = {}
        for text in texts:
            folders = text.parent.relative_to(root).parts
            for depth, folder in enumerate(folders):
                if _TEXT_FOLDER.fullmatch(folder):
                    by_position[folders[:depth], folders[depth + 1 :], text.name.lower()] = text

        def candidates(recording: Path) -> Iterator[Path | None]:
            folders = recording.parent.relative_to(root).parts
            stems = dict.fromkeys([recording.stem, without_microphone(recording.stem)])
            for name in (stem.lower() + suffix for stem in stems for suffix in SUFFIXES):
                for depth in reversed(range(len(folders) + 1)):
                    yield by_position.get((folders[:depth], folders[depth:], name))
                    yield by_position.get((folders[:depth], folders[depth + 1 :], name))

        claims: dict[Path, list[Path]] = defaultdict(list)
        for recording in self._lacking() if by_position else ():
            found = next(filter(None, candidates(recording)), None)
            if found:
                claims[found].append(recording)
        for text, recordings in claims.items():
            self._settle(text, recordings)

    def _find_in_lists(self, paths: Sequence[Path], watch: Watch) -> None:
        """A list speaks of the recordings below its own folder, or else of any that has the name."""
        by_name: dict[str, list[Path]] = defaultdict(list)
        for recording in self._lacking():
            by_name[recording.stem].append(recording)
        for path in paths:
            watch(path)
            entries = list(_read_list(path))
            if not any(isinstance(entry, tuple) and entry[0] in by_name for entry in entries):
                continue  # It only has the name of a list.
            self.lists.add(path)
            for entry in entries:
                if isinstance(entry, LeftOut):
                    self.stray_lines.append(entry)
                    continue
                name, line = entry
                named = by_name.get(name, [])
                below = [recording for recording in named if recording.is_relative_to(path.parent)]
                is_apart = _TEXT_FOLDER.fullmatch(path.parent.name)
                self._claim(line, name, below or (named if is_apart else []))

    def _claim(self, line: Line, name: str, recordings: list[Path]) -> None:
        earlier = self.by_recording.get(recordings[0]) if recordings else None
        if isinstance(earlier, Line):
            self.stray_lines.append(LeftOut(line.place, f"{name} is already at {earlier.place}", id=name))
        elif recordings:
            self._settle(line, recordings)
        else:
            self.stray_lines.append(LeftOut(line.place, "no audio file of this name", malformed=False, id=name[:200]))

    def _settle(self, transcript: Path | Line, recordings: list[Path]) -> None:
        """Recordings of one name in several folders are more likely different speakers' than copies."""
        folders = list(dict.fromkeys(recording.parent for recording in recordings))
        place = transcript.place if isinstance(transcript, Line) else transcript
        for recording in recordings:
            self.by_recording[recording] = transcript
            if len(folders) > 1:
                self.disputed[recording] = f"{place} could be the transcript in {folders[0]} or in {folders[1]}"


def _read_list(path: Path) -> Iterator[tuple[str, Line] | LeftOut]:
    """Each line with the name of its recording, which may be written with a suffix or without."""
    lines: list[tuple[str, Line]] = []
    for entry in tables.checked_lines(path):
        if isinstance(entry, LeftOut):
            yield entry
            continue
        number, text = entry
        if not text.strip():
            continue
        name, *rest = text.split(maxsplit=1)
        line = Line(path, number, "".join(rest).strip())
        if "\t" in line.text:
            line.problem = "expected a name and its words, but there are more cells. Add a header, and give this file"
        lines.append((name.rpartition(".")[0] if is_audio(name) else name, line))
    _drop_pinyin(path, [line for _, line in lines])
    yield from lines


def _drop_pinyin(path: Path, lines: list[Line]) -> None:
    """AISHELL-3 follows each character with its pinyin."""
    is_paired = [bool(line.text) and not _CHARACTER_AND_PINYIN.sub("", line.text) for line in lines]
    if is_paired.count(True) <= len(lines) / 2:
        return
    warn(path, "the pinyin after each character is not used")
    for line, paired in zip(lines, is_paired, strict=True):
        if paired:
            line.text = _CHARACTER_AND_PINYIN.sub(r"\1", line.text)
        else:
            line.problem = "expected each character with its pinyin, as on the other lines"
