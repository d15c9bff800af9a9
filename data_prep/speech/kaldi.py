"""Kaldi folders: `text` and `wav.scp`, and optionally `segments`, `instruct`, `utt2spk` and CosyVoice's `.pt` files."""

import itertools
import pickle
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch

from data_prep import tables
from data_prep.cache import Watch
from data_prep.data_warnings import warn
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import Clip
from data_prep.speech.audio_finder import AudioFinder
from data_prep.speech.column_names import REJECTED
from data_prep.speech.reading import IGNORED, PLAIN, Reading
from data_prep.speech.survey import SAMPLED_PATHS
from data_prep.speech.utterance import Utterance, Utterances, as_speech_tokens, as_vector, instructed, segment
from trainyard.errors import DataError

FILES = TEXT, RECORDINGS, SEGMENTS, TOKENS = ("text", "wav.scp", "segments", "utt2speech_token.pt")
INSTRUCTIONS = "instruct"
SPEAKERS = "utt2spk"
UTTERANCE_VECTORS = "utt2embedding.pt"
SPEAKER_VECTORS = "spk2embedding.pt"
REJECTED_TOKENS = "utt2reject_speech_token.pt"
Table = dict[str, tuple[int, str]]
"""By a line's first word, its number and the rest of it."""


def is_kaldi_folder(folder: Path) -> bool:
    return (folder / RECORDINGS).is_file() or (folder / TOKENS).is_file()


def read_kaldi(folder: Path, watch: Watch, *, reading: Reading = PLAIN) -> Utterances:
    for name in (*FILES, INSTRUCTIONS):
        watch(folder / name)
    has_text = (folder / TEXT).is_file()
    if reading.needs_text and not has_text:
        raise DataError(f"{folder} looks like a Kaldi folder, but has no `{TEXT}` file")
    side_files = _SideFiles(folder, reading, watch)
    yield from side_files.unreadable
    if not has_text:
        yield from side_files.untranscribed()
        return

    first_lines: dict[str, int] = {}
    for entry in _entries(folder / TEXT):
        if isinstance(entry, LeftOut):
            yield entry
            continue
        number, key, text = entry
        place = f"{folder / TEXT}:{number}"
        if first_lines.setdefault(key, number) == number:
            yield side_files.utterance(place, key, text)
        else:
            yield LeftOut(place, f"{key} is already on line {first_lines[key]}", id=key)
    yield from side_files.without_text(first_lines)


class _SideFiles:
    """All the files but `text`. They are held in memory, since their lines may come in any order."""

    def __init__(self, folder: Path, reading: Reading, watch: Watch) -> None:
        self._folder = folder
        self.unreadable: list[LeftOut] = []
        self._recordings = self._read_table(RECORDINGS)
        self._segments = self._read_table(SEGMENTS)
        self._tokens = _read_dict(folder / TOKENS)
        self._instructions: Table = {}
        if reading.part_of(INSTRUCTIONS):
            self._instructions = self._read_table(INSTRUCTIONS)
        elif (folder / INSTRUCTIONS).is_file() and reading.columns.get(INSTRUCTIONS) != IGNORED:
            warn(folder / INSTRUCTIONS, "this file is not used, since the model takes no instructions")

        def wanted(part: str, name: str) -> bool:
            if reading.part_of(part):
                watch(folder / name)
            return reading.part_of(part) is not None

        def read_if_wanted(part: str, name: str) -> dict[str, Any]:
            return (_read_dict(folder / name) or {}) if wanted(part, name) else {}

        self._speakers = self._read_table(SPEAKERS) if wanted("speaker", SPEAKERS) else {}
        self._utterance_vectors = read_if_wanted("utt_embedding", UTTERANCE_VECTORS)
        self._speaker_vectors = read_if_wanted("spk_embedding", SPEAKER_VECTORS)
        self._rejected_tokens = read_if_wanted(REJECTED, REJECTED_TOKENS)

        # With `segments`, that file says where each utterance's audio is, and `wav.scp` names whole recordings.
        has_segments = any(True for _ in _entries(folder / SEGMENTS))
        self._clips_file = SEGMENTS if has_segments else RECORDINGS
        self._clips = self._segments if has_segments else self._recordings
        sample = [_unquoted(written) for _, written in itertools.islice(self._recordings.values(), SAMPLED_PATHS)]
        self._finder = AudioFinder(folder / RECORDINGS, sample, reading.audio_dir, watch)

    def _read_table(self, name: str) -> Table:
        table: Table = {}
        for entry in _entries(self._folder / name):
            if isinstance(entry, LeftOut):
                self.unreadable.append(entry)
                continue
            number, key, value = entry
            first_number, _ = table.setdefault(key, (number, value))
            if first_number != number:
                reason = f"{key} is already on line {first_number}"
                self.unreadable.append(LeftOut(self._place(name, number), reason, id=key))
        return table

    def _place(self, name: str, number: int) -> str:
        return f"{self._folder / name}:{number}"

    def utterance(self, place: str, key: str, text: str) -> Utterance | LeftOut:
        try:
            speech_tokens = self._speech_tokens(key)
            optional = self._optional_parts(key)
            if key not in self._clips and speech_tokens is None:
                raise BadRow(f"{key} is not in {self._clips_file}")
            if key in self._instructions:
                text = instructed(text, self._instructions[key][1])
            elif self._instructions:
                warn(place, f"the utterance has no line in `{INSTRUCTIONS}`, and is trained on without an instruction")
        except BadRow as error:
            return LeftOut(place, str(error), id=key)
        if key not in self._clips:
            return Utterance(place, key, text, None, speech_tokens, audio_place=place, **optional)

        audio_place = self._place(self._clips_file, self._clips[key][0])
        try:
            clip = self._clip(key, is_needed=speech_tokens is None)
        except BadRow as error:
            return LeftOut(audio_place, str(error), id=key)
        return Utterance(place, key, text, clip, speech_tokens, audio_place=audio_place, **optional)

    def untranscribed(self) -> Utterances:
        for key, (number, _) in self._clips.items():
            yield self.utterance(self._place(self._clips_file, number), key, "")

    def _optional_parts(self, key: str) -> dict[str, Any]:
        _, speaker = self._speakers.get(key, (0, ""))
        parts: dict[str, Any] = {"speaker": speaker or None}
        if key in self._utterance_vectors:
            parts["utt_embedding"] = as_vector(self._utterance_vectors[key])
        if speaker in self._speaker_vectors:
            parts["spk_embedding"] = as_vector(self._speaker_vectors[speaker])
        if key in self._rejected_tokens:
            parts["rejected_tokens"] = as_speech_tokens(self._rejected_tokens[key])
        return parts

    def _speech_tokens(self, key: str) -> list[int] | None:
        if self._tokens is None:
            return None
        if key not in self._tokens:
            raise BadRow(f"{key} is not in {TOKENS}")
        return as_speech_tokens(self._tokens[key])

    def _clip(self, key: str, is_needed: bool) -> Clip | None:
        if self._clips_file == RECORDINGS:
            path = self._recording(key, is_needed)
            return Clip(path) if path else None
        try:
            recording, written_start, written_end = self._segments[key][1].split()
            start = float(written_start)
            end = float(written_end)
        except ValueError:
            raise BadRow("expected `utterance recording start end`") from None
        if recording not in self._recordings:
            raise BadRow(f"{recording} is not in {RECORDINGS}")
        path = self._recording(recording, is_needed)
        if path is None:
            return None
        return segment(path, start, None if end == -1 else end)

    def _recording(self, name: str, is_needed: bool) -> Path | None:
        _, written = self._recordings[name]
        if written and not written.endswith("|"):
            return self._finder.find(_unquoted(written))
        if is_needed:
            raise BadRow(f"{RECORDINGS} must name an audio file; commands are never run")
        return None

    def without_text(self, with_text: Container[str]) -> Iterator[LeftOut]:
        for key, (number, _) in self._clips.items():
            if key not in with_text:
                yield LeftOut(self._place(self._clips_file, number), f"{key} is not in {TEXT}", id=key)
        for key in self._tokens or ():
            if key not in with_text and key not in self._clips:
                yield LeftOut(str(self._folder / TOKENS), f"{key} is not in {TEXT}", id=str(key))
        for key, (number, _) in self._instructions.items():
            if key not in with_text:
                warn(self._place(INSTRUCTIONS, number), f"the line is not used: its utterance is not in `{TEXT}`")
        if self._clips_file == SEGMENTS:
            cut = {name for _, value in self._segments.values() for name in value.split()[:1]}
            for name, (number, _) in self._recordings.items():
                if name not in cut:
                    warn(self._place(RECORDINGS, number), f"the recording is not used: `{SEGMENTS}` has no part of it")


def _entries(path: Path) -> Iterator[tuple[int, str, str] | LeftOut]:
    """Each line's number, its first word, and the rest of it."""
    if not path.is_file():
        return
    for entry in tables.checked_lines(path):
        if isinstance(entry, LeftOut):
            yield entry
            continue
        number, line = entry
        if line.strip():
            key, *rest = line.split(maxsplit=1)
            yield number, key, "".join(rest).strip()


def _unquoted(written: str) -> str:
    is_quoted = len(written) > 2 and written[0] == written[-1] and written[0] in "\"'"
    return written[1:-1] if is_quoted else written


def _read_dict(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        stored = None
    if not isinstance(stored, dict):
        raise DataError(f"{path} is not a torch-saved dict of lists or tensors")
    return stored
