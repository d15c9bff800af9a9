"""Audio files at any depth, each with a transcript of the same name beside it."""

import re
from pathlib import Path

from data_prep.cache import Watch
from data_prep.folders import walk
from data_prep.rows import LeftOut
from data_prep.speech.audio import AUDIO_SUFFIXES, UNREADABLE_SUFFIXES, Clip
from data_prep.speech.utterance import Utterance, Utterances
from trainyard.errors import UserError
from trainyard.text_files import read_text

_TRANSCRIPT_SUFFIXES = (".normalized.txt", ".txt", ".lab")  # the first is LibriTTS's
_MAX_TRANSCRIPT_BYTES = 2**20
_STARTS_WITH_TIMES = re.compile(r"\s*0(\.0+)?\s+([0-9]{4,}|[0-9]+\.[0-9]{2,})\s")  # TIMIT, HTK, Audacity


def is_audio(name: str) -> bool:
    return name.lower().endswith((*AUDIO_SUFFIXES, *UNREADABLE_SUFFIXES))


def read_loose_files(root: Path, watch: Watch) -> Utterances:
    for folder, names in walk(root, watch):
        present, by_lower_case = set(names), {name.lower(): name for name in names}
        used: set[str | None] = set()
        for name in filter(is_audio, names):
            stem = name.rpartition(".")[0]
            wanted = [*(stem + suffix for suffix in _TRANSCRIPT_SUFFIXES), f"{name}.txt"]
            beside = [other if other in present else by_lower_case.get(other.lower()) for other in wanted]
            used.update(beside, [f"{stem}.original.txt"])
            yield _with_transcript(folder / name, next(filter(None, beside), None), root, watch)
        for name in names:  # not malformed: it may be a README
            if name.lower().endswith(_TRANSCRIPT_SUFFIXES) and name not in used:
                yield LeftOut(str(folder / name), "no audio file of this name", malformed=False)
            elif name.lower().endswith(".parquet"):
                yield LeftOut(str(folder / name), "not read, since the folder has audio files too", malformed=False)


def _with_transcript(audio: Path, transcript_name: str | None, root: Path, watch: Watch) -> Utterance | LeftOut:
    name = audio.relative_to(root).with_suffix("").as_posix()
    if transcript_name is None:
        return LeftOut(str(audio), "no .txt or .lab of the same name beside it", id=name)
    transcript = audio.with_name(transcript_name)
    watch(transcript)
    try:
        if transcript.exists() and transcript.stat().st_size > _MAX_TRANSCRIPT_BYTES:
            return LeftOut(f"{transcript}:1", "over 1 MiB: this is not one utterance's transcript", id=name)
        text = read_text(transcript)
    except UserError as error:
        return LeftOut.from_error(error, str(transcript), name)
    if _STARTS_WITH_TIMES.match(text):
        return LeftOut(f"{transcript}:1", "begins with times; a transcript must hold only the words", id=name)
    return Utterance(f"{transcript}:1", name, text, Clip(audio), audio_place=str(audio))
