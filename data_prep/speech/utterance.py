"""One utterance, and the checks of the values that every format of corpus gives for it."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.parts import Part
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import Clip

END_OF_PROMPT = "<|endofprompt|>"
_LATEST_SECOND = 1e9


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
    speaker: str | None = None
    utt_embedding: list[float] | None = None
    """The speaker vector of this clip."""
    spk_embedding: list[float] | None = None
    """The mean vector of its speaker."""
    rejected_tokens: list[int] | None = None
    """A worse reading of the same text, for DPO."""
    doubt: str | None = None
    """What the row's table holds against it."""
    part: Part | None = None
    """What the row's own `split` cell says."""
    split: str | None = None
    """What it is used for, if its corpus has parts."""


Utterances = Iterator[Utterance | LeftOut]


def instructed(text: str, instruction: str) -> str:
    """CosyVoice2 reads an instruction on how to speak as the start of the text, up to `END_OF_PROMPT`."""
    instruction = instruction.strip().removesuffix(END_OF_PROMPT)
    if not instruction or not text.strip():
        return text
    if END_OF_PROMPT in text:
        raise BadRow(f"the text has an instruction before {END_OF_PROMPT} already, and `instruct` gives another")
    if END_OF_PROMPT in instruction:
        raise BadRow(f"an instruction may have {END_OF_PROMPT} only at its end")
    return instruction + END_OF_PROMPT + text.strip()


def audio_path(written: str, folder: Path) -> Path:
    """A relative path starts from `folder`. A Windows path's backslashes are understood."""
    if re.match(r"[a-z][a-z0-9+]+://", written) or "\x00" in written:
        raise BadRow(f"the audio must be a local file, not {excerpt(written)}")
    if written.startswith("~/"):
        return Path.home() / written[2:]
    if "\\" in written and not os.path.lexists(folder / written):
        return folder / written.replace("\\", "/")
    return folder / written


def segment(source: Path | bytes, start: float, end: float | None) -> Clip:
    """An `end` of None is the recording's own."""
    stop = _LATEST_SECOND if end is None else end
    if not 0 <= start < stop <= _LATEST_SECOND:
        raise BadRow(f"a segment cannot run from {start} s to {end} s")
    return Clip(source, start, end)


def as_speech_tokens(value: Any) -> list[int]:
    items = _as_list(value)
    if isinstance(value, str):
        if all(re.fullmatch(r"-?[0-9]{1,18}", item) for item in items):
            return [int(item) for item in items]
    elif isinstance(items, list):
        kinds = set(map(type, items))
        if kinds <= {int}:
            return items
        if kinds <= {int, float} and all(item % 1 == 0 for item in items):
            return [int(item) for item in items]
    raise BadRow(f"speech tokens must be a list of whole numbers, not {excerpt(value)}")


def as_vector(value: Any) -> list[float]:
    try:
        vector = [float(item) for item in _as_list(value)]
    except (TypeError, ValueError, OverflowError):
        vector = []
    if not vector or not all(map(math.isfinite, vector)):
        raise BadRow(f"a speaker vector must be a list of numbers, not {excerpt(value)}")
    return vector


def _as_list(value: Any) -> Any:
    """The items of a tensor, a tuple, or a list's text as a CSV cell holds it. Any other value stays as it is."""
    if isinstance(value, str):
        return value.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if hasattr(value, "tolist"):
        is_batch_of_one = value.ndim == 2 and len(value) == 1
        return value[0].tolist() if is_batch_of_one else value.tolist()
    if isinstance(value, tuple):
        return list(value)
    return value


def excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= 60 else text[:57] + "..."
