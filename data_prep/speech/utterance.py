"""One utterance, and how a record of a table becomes one."""

import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import Clip
from data_prep.tables import Record

# The first name of each wins. Two of the others in one row are ambiguous.
TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence")
AUDIO_COLUMNS = ("audio", "wav", "path", "file", "file_name", "audio_path", "audio_file", "audio_filepath", "wav_path")
TOKEN_COLUMNS = ("speech_tokens", "speech_token")
ID_COLUMNS = ("id", "utt", "utt_id", "key")
COLUMNS_WITHOUT_AUDIO = {*TEXT_COLUMNS, *TOKEN_COLUMNS, *ID_COLUMNS, "speech_tokenizer"}
COLUMNS = {*COLUMNS_WITHOUT_AUDIO, *AUDIO_COLUMNS, "audio_data", "offset", "duration", "start", "end"}


@dataclass
class Utterance:
    place: str
    id: str
    text: str
    audio: Clip | None = None
    speech_tokens: list[int] | None = None
    audio_place: str | None = None
    """Where the audio is named, if not at `place`."""
    speech_tokenizer: str | None = None
    """What made the speech tokens, if the row says."""


Utterances = Iterator[Utterance | LeftOut]


def names_an_utterance(columns: Collection[str]) -> bool:
    return any(name in columns for name in TEXT_COLUMNS) and any(
        name in columns for name in (*AUDIO_COLUMNS, *TOKEN_COLUMNS)
    )


def audio_path(written: str, folder: Path) -> Path:
    """Relative to the folder of the file that names it."""
    if re.match(r"[a-z][a-z0-9+]+://", written) or "\x00" in written:
        raise BadRow(f"the audio must be a local file, not {written!r}")
    path = folder / (Path.home() / written[2:] if written.startswith("~/") else written)
    return folder / written.replace("\\", "/") if "\\" in written and not os.path.lexists(path) else path


def as_speech_tokens(value: Any) -> list[int]:
    """A list of whole numbers, or the text of one, as a CSV cell holds it."""
    if isinstance(value, str):
        items = value.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
        if all(re.fullmatch(r"-?[0-9]{1,18}", item) for item in items):
            return [int(item) for item in items]
    elif hasattr(value, "tolist"):
        return as_speech_tokens(value.flatten().tolist() if value.ndim == 2 and len(value) == 1 else value.tolist())
    elif isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if kinds <= {int}:
            return list(value)
        if kinds <= {int, float} and all(item % 1 == 0 for item in value):
            return [int(item) for item in value]
    raise BadRow(f"speech tokens must be a list of whole numbers, not {_excerpt(value)}")


def from_record(record: Record, folder: Path) -> Utterance | LeftOut:
    fields = record.fields
    name = next((str(fields[column]) for column in ID_COLUMNS if fields.get(column) not in (None, "")), None)
    try:
        text = _pick(fields, TEXT_COLUMNS)
        if text is None and not any(column in fields for column in TEXT_COLUMNS):
            raise BadRow(f"no `text` among: {', '.join(fields)}")
        if isinstance(text, bool) or not isinstance(text, str | int | None):
            raise BadRow(f"the text must be a string, not {_excerpt(text)}")
        tokens, audio = _pick(fields, TOKEN_COLUMNS), _clip(fields, folder)
        if tokens is None and audio is None:
            raise BadRow("neither `audio` nor `speech_tokens` is given")
        if name is None:
            name = audio.source.stem if audio and isinstance(audio.source, Path) else Path(record.place).name
        speech_tokens = None if tokens is None else as_speech_tokens(tokens)
        text, tokenizer = "" if text is None else str(text), str(fields.get("speech_tokenizer") or "")
        return Utterance(record.place, name, text, audio, speech_tokens, speech_tokenizer=tokenizer or None)
    except BadRow as error:
        return LeftOut(record.place, str(error), id=name)


def _pick(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    present = [name for name in names if name in fields]
    if len(present) > 1 and present[0] != names[0]:
        raise BadRow(f"both `{present[0]}` and `{present[1]}` could be the {names[0]}: name the right one `{names[0]}`")
    return fields[present[0]] if present and fields[present[0]] != "" else None


def _clip(fields: dict[str, Any], folder: Path) -> Clip | None:
    value = fields.get("audio_data") or _pick(fields, AUDIO_COLUMNS)
    if isinstance(value, dict):  # how `datasets` stores audio
        value = value.get("bytes") or value.get("path")
    if value is None:
        return None
    if not isinstance(value, str | bytes):
        raise BadRow(f"the audio must be a path, not {_excerpt(value)}")
    source = value if isinstance(value, bytes) else audio_path(value.strip(), folder)
    start, end, offset, duration = (_seconds(fields, name) for name in ("start", "end", "offset", "duration"))
    if start is not None and isinstance(source, bytes):
        start = None  # embedded audio is cut already; the times say where it came from
    start = offset if start is None else start
    if start is None:  # `duration` alone only describes the file, as in NeMo's manifests
        return Clip(source)
    return segment(source, start, start + duration if end is None and duration else end)


def _seconds(fields: dict[str, Any], name: str) -> float | None:
    try:
        return None if fields.get(name) in (None, "") else float(fields[name])
    except (TypeError, ValueError):
        if name == "duration" and not {"start", "offset"} & set(fields):
            return None  # it would not be used
        raise BadRow(f"`{name}` must be seconds, not {_excerpt(fields[name])}") from None


def segment(source: Path | bytes, start: float, end: float | None) -> Clip:
    if not 0 <= start < (1e9 if end is None else end) <= 1e9:
        raise BadRow(f"a segment cannot run from {start} s to {end} s")
    return Clip(source, start, end)


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= 60 else text[:57] + "..."
