"""Kaldi folders: `text` and `wav.scp`, and optionally `segments` and `utt2speech_token.pt`."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from data_prep.cache import Watch
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import Clip
from data_prep.speech.utterance import Utterance, Utterances, as_speech_tokens, audio_path, segment
from trainyard.errors import DataError
from trainyard.text_files import read_lines

FILES = TEXT, RECORDINGS, SEGMENTS, TOKENS = ("text", "wav.scp", "segments", "utt2speech_token.pt")
Table = dict[str, tuple[int, str]]  # id: line number, and the rest of the line


def is_kaldi_folder(folder: Path) -> bool:
    return (folder / RECORDINGS).is_file() or (folder / TOKENS).is_file()


def read_kaldi(folder: Path, watch: Watch) -> Utterances:
    for name in FILES:
        watch(folder / name)
    if not (folder / TEXT).is_file():
        raise DataError(f"{folder} looks like a Kaldi folder, but has no `{TEXT}` file")
    recordings: Table = {}
    segments: Table = {}
    for name, table in ((RECORDINGS, recordings), (SEGMENTS, segments)):
        for number, key, value in _entries(folder / name):
            if table.setdefault(key, (number, value))[0] != number:
                yield LeftOut(f"{folder / name}:{number}", f"{key} is already on line {table[key][0]}", id=key)
    tokens = _read_tokens(folder / TOKENS)

    seen: dict[str, int] = {}
    for number, key, text in _entries(folder / TEXT):
        place = f"{folder / TEXT}:{number}"
        try:
            if seen.setdefault(key, number) != number:
                raise BadRow(f"{key} is already on line {seen[key]}")
            if tokens is not None and key not in tokens:
                raise BadRow(f"{key} is not in {TOKENS}")
            speech_tokens = None if tokens is None else as_speech_tokens(tokens[key])
            clip = None
            if key in (segments or recordings):
                place = f"{folder / (SEGMENTS if segments else RECORDINGS)}:{(segments or recordings)[key][0]}"
                clip = _clip(key, recordings, segments, folder, needed=tokens is None)
            elif tokens is None:
                raise BadRow(f"{key} is not in {SEGMENTS if segments else RECORDINGS}")
            yield Utterance(f"{folder / TEXT}:{number}", key, text, clip, speech_tokens, audio_place=place)
        except BadRow as error:
            yield LeftOut(place, str(error), id=key)
    for key, (number, _) in (segments or recordings).items():
        if key not in seen:
            yield LeftOut(
                f"{folder / (SEGMENTS if segments else RECORDINGS)}:{number}", f"{key} is not in {TEXT}", id=key
            )
    for key in tokens or ():
        if key not in seen and key not in (segments or recordings):
            yield LeftOut(str(folder / TOKENS), f"{key} is not in {TEXT}", id=str(key))


def _entries(path: Path) -> Iterator[tuple[int, str, str]]:
    if path.is_file():
        for number, line in read_lines(path):
            if parts := line.split(maxsplit=1):
                yield number, parts[0], "".join(parts[1:]).strip()


def _clip(key: str, recordings: Table, segments: Table, folder: Path, needed: bool) -> Clip | None:
    recording, times = key, None
    if segments:
        try:
            recording, start, end = segments[key][1].split()
            times = float(start), None if float(end) == -1 else float(end)
        except ValueError:
            raise BadRow("expected `utterance recording start end`") from None
        if recording not in recordings:
            raise BadRow(f"{recording} is not in {RECORDINGS}")
    written = recordings[recording][1]
    if written.endswith("|") or not written:
        if not needed:
            return None
        raise BadRow(f"{RECORDINGS} must name an audio file; commands are never run")
    is_quoted = len(written) > 2 and written[0] == written[-1] and written[0] in "\"'"
    path = audio_path(written[1:-1] if is_quoted else written, folder)
    return segment(path, *times) if times else Clip(path)


def _read_tokens(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        tokens = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        tokens = None
    if not isinstance(tokens, dict):
        raise DataError(f"{path} is not a torch-saved dict of lists or tensors")
    return tokens
