"""The speaker of a recording, where a corpus says it only by the names of its files and folders."""

import re
from pathlib import Path

_PUBLISHED_PATHS = [
    re.compile(r"/([0-9]+)/([0-9]+)/\1[-_]\2[-_][0-9_]+\.\w+$"),  # LibriSpeech, LibriTTS and MLS
    re.compile(r"/([ps][0-9]+)/\1_[0-9]+(_mic[12])?\.\w+$"),  # VCTK
    re.compile(r"/(SSB[0-9]{4})[0-9]{4}\.\w+$"),  # AISHELL-3
    re.compile(r"/BAC009(S[0-9]{4})W[0-9]{4}\.\w+$"),  # AISHELL-1
    re.compile(r"/cmu_us_([a-z]+)_arctic/wav/[^/]+$"),  # CMU ARCTIC
]
_AUDIO_FOLDER = re.compile(r"(wav|wave|clip|audio|recording)s?", re.IGNORECASE)


def speaker_of_published(recording: Path) -> str | None:
    """It holds for a table that names these files too."""
    path = recording.absolute().as_posix()
    return next((found[1] for pattern in _PUBLISHED_PATHS if (found := pattern.search(path))), None)


def speaker_of_tree(recording: Path, transcript: Path) -> str | None:
    """As in VCTK, `txt/anna/1.txt` with `wav48/anna/1.wav` is Anna's."""
    folder = recording.parent
    return folder.name if transcript.parent != folder and transcript.parent.name == folder.name else None


def speaker_of_listed(recording: Path, listing: Path) -> str | None:
    """As in AISHELL and VIVOS, one list serves a folder for each speaker, whose name is in those of its clips."""
    folder = recording.parent
    is_speakers = folder != listing.parent and folder.name in recording.stem
    return folder.name if is_speakers and not _AUDIO_FOLDER.fullmatch(folder.name) else None
