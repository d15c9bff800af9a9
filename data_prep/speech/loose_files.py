"""Audio files at any depth, each with a transcript of its own name."""

import re
from collections.abc import Sequence
from pathlib import Path

from data_prep.cache import Watch
from data_prep.rows import LeftOut
from data_prep.speech.audio import Clip
from data_prep.speech.layout_speakers import speaker_of_listed, speaker_of_published, speaker_of_tree
from data_prep.speech.reading import Reading
from data_prep.speech.transcripts import SUFFIXES, Line, Transcripts, preferred_twin
from data_prep.speech.utterance import Utterance, Utterances
from trainyard import data_rules
from trainyard.errors import UserError
from trainyard.text_files import read_text, unpacked_suffix

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".list", ".parquet")
_MAX_TRANSCRIPT_BYTES = 2**20
_STARTS_WITH_TIMES = re.compile(r"\s*0(\.0+)?\s+([0-9]{4,}|[0-9]+\.[0-9]{2,})\s")  # TIMIT, HTK and Audacity do.
_STARTS_AS_SUBTITLES = re.compile(r"\s*(WEBVTT\s+)?([0-9]+\s+)?\[?[0-9:.,]+ *--> ")


def pair_with_transcripts(
    root: Path, files: Sequence[Path], transcripts: Transcripts, watch: Watch, reading: Reading
) -> Utterances:
    """`files` may be only some of those that the `transcripts` were found among."""
    found = transcripts.by_recording
    recordings = set(transcripts.recordings)
    used = {each for each in found.values() if isinstance(each, Path)} | transcripts.lists
    stems = {recording.with_suffix("") for recording in recordings}
    orphans = [file for file in files if _is_orphan(file, used, stems)]
    no_transcript = _no_transcript(files, orphans)
    finds_speakers = reading.part_of("speaker") and not data_rules.is_earlier_run()

    for file in files:
        if file not in recordings:
            continue
        name = file.relative_to(root).with_suffix("").as_posix()
        transcript = found.get(file)
        twin = preferred_twin(file)
        if transcript is None and not reading.needs_text:
            yield Utterance(str(file), name, "", Clip(file))
        elif transcript is None:
            yield LeftOut(str(file), no_transcript, id=name)
        elif file in transcripts.disputed:
            yield LeftOut(str(file), transcripts.disputed[file], id=name)
        elif twin and found.get(twin) == transcript:
            yield LeftOut.aside(str(file), f"the same utterance is taken from {twin.name}", name)
        else:
            if isinstance(transcript, Line):
                row = _from_line(file, name, transcript)
            else:
                watch(transcript)
                row = _from_file(file, name, transcript)
            if finds_speakers and isinstance(row, Utterance):
                row.speaker = _speaker(file, transcript)
            yield row
    yield from transcripts.stray_lines

    with_transcripts = {file.parent for file in used - transcripts.lists}
    above_transcripts = {folder.parent for folder in with_transcripts}
    for file in orphans:  # Away from the transcripts, such a file is a corpus's paperwork, and no clip is lost.
        is_a_clips = file.parent in with_transcripts or file.parent.parent in above_transcripts
        yield LeftOut(str(file), "no audio file of this name", malformed=False, set_aside=not is_a_clips)


def _speaker(recording: Path, transcript: Path | Line) -> str | None:
    if isinstance(transcript, Line):
        return speaker_of_published(recording) or speaker_of_listed(recording, transcript.path)
    return speaker_of_tree(recording, transcript)


def _is_orphan(file: Path, used: set[Path], stems: set[Path]) -> bool:
    """A second text of a recording, such as LibriTTS's `.original.txt`, is merely unused."""
    if file in used or not file.name.lower().endswith(SUFFIXES):
        return False
    stem = file.with_suffix("")
    return stem not in stems and stem.with_suffix("") not in stems


def _no_transcript(files: Sequence[Path], orphans: list[Path]) -> str:
    reason = "no .txt or .lab of the same name beside it"
    lists = [file for file in files if unpacked_suffix(file) in TABLE_SUFFIXES] or orphans
    if not lists:
        return reason
    return f"{reason}. If {' or '.join(map(str, lists[:3]))} lists the transcripts, give that file instead"


def _from_line(recording: Path, name: str, line: Line) -> Utterance | LeftOut:
    if line.problem:
        return LeftOut(line.place, line.problem, id=name)
    return Utterance(line.place, name, line.text, Clip(recording), audio_place=str(recording))


def _from_file(recording: Path, name: str, transcript: Path) -> Utterance | LeftOut:
    place = f"{transcript}:1"
    try:
        if transcript.exists() and transcript.stat().st_size > _MAX_TRANSCRIPT_BYTES:
            return LeftOut(place, "over 1 MiB: this is not one utterance's transcript", id=name)
        text = read_text(transcript)
    except UserError as error:
        return LeftOut.from_error(error, str(transcript), name)
    if _STARTS_WITH_TIMES.match(text) or _STARTS_AS_SUBTITLES.match(text):
        return LeftOut(place, "begins with times; a transcript must hold only the words", id=name)
    return Utterance(place, name, text, Clip(recording), audio_place=str(recording))
