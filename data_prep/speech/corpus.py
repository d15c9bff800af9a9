"""Recognises the layout of a speech corpus and streams its utterances."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_prep import tables
from data_prep.cache import Watch
from data_prep.rows import BadRow, LeftOut
from data_prep.speech import kaldi
from data_prep.speech.audio import AUDIO_SUFFIXES, UNREADABLE_SUFFIXES, Clip
from data_prep.speech.utterance import COLUMNS, Utterance, Utterances, audio_path, from_record, names_an_utterance
from trainyard import run_folder
from trainyard.errors import DataError, UserError
from trainyard.text_files import NOT_UTF8, is_garbled, numbered_lines, read_text

_INDEX_FILES = ("data.list", "metadata.csv", "metadata.tsv", "metadata.jsonl")
_TRANSCRIPT_SUFFIXES = (".normalized.txt", ".txt", ".lab")  # the first is LibriTTS's
_MAX_TRANSCRIPT_BYTES = 2**20
_RESAVED_AS_CSV = re.compile(r'(,,|;;)$|," [^"]*""')  # padded to the widest row, or a quoted cell after a comma


def read_corpus(sources: Sequence[str], watch: Watch) -> Utterances:
    for source in map(Path, sources):
        if not source.exists():
            raise DataError(f"{source} does not exist")
        try:
            for row in _read_folder(source, watch) if source.is_dir() else _read_file(source, watch):
                if isinstance(row, Utterance):
                    row.text = " ".join(row.text.split())
                yield row
        except PermissionError as error:
            raise DataError(f"{error.filename}: {error.strerror}") from None


def _read_folder(folder: Path, watch: Watch) -> Utterances:
    watch(folder)
    if kaldi.is_kaldi_folder(folder):
        return kaldi.read_kaldi(folder, watch)
    with os.scandir(folder) as entries:
        indexes = {entry.name.lower(): entry.name for entry in entries if entry.name.lower() in _INDEX_FILES}
    if indexes:
        return _read_file(folder / indexes[min(indexes, key=_INDEX_FILES.index)], watch)
    return _read_loose_files(folder, watch)


def _read_file(path: Path, watch: Watch) -> Utterances:
    watch(path)
    suffix = path.suffix.lower()
    if path.name in kaldi.FILES:
        return kaldi.read_kaldi(path.parent, watch)
    if suffix == ".parquet" or tables.is_parquet(path):  # upstream's shards end in .tar
        return _from_records(tables.read_parquet(path, COLUMNS), path)
    if suffix in tables.JSON_SUFFIXES:
        return _from_records(tables.read_json(path), path)
    if suffix == ".list" and not _has_bars(path):
        return _read_shard_list(path, watch)
    if suffix in (*AUDIO_SUFFIXES, ".xlsx", ".xls", ".ods", ".zip", ".gz", ".tar"):
        raise DataError(f"{path} is not a table of utterances. Give a folder, or a JSONL, CSV or Parquet file")
    if header := tables.find_header(path, names_an_utterance):
        return _from_records(tables.read_delimited(path, *header), path)
    if _has_bars(path):
        return _read_ljspeech(path, watch)
    first = next((line for _, line in numbered_lines(path) if line.strip()), "")
    if first.lstrip().startswith("{"):
        return _from_records(tables.read_json(path), path)
    cause = (
        NOT_UTF8
        if is_garbled(first)
        else f"expected a header with `text` and `audio` or `speech_tokens`: {first[:80]!r}"
    )
    raise DataError(f"{path}:1: {cause}")


def _from_records(records: tables.Records, path: Path) -> Utterances:
    for record in records:
        yield record if isinstance(record, LeftOut) else from_record(record, path.parent)


def _read_shard_list(path: Path, watch: Watch) -> Utterances:
    for number, line in numbered_lines(path):
        if not (written := line.strip().replace("\\", "/")) or written.startswith("#"):
            continue
        if is_garbled(written):
            yield LeftOut(f"{path}:{number}", NOT_UTF8)
            continue
        # Upstream writes paths as they were on the day, often from the recipe's folder, and the shards beside the list.
        candidates = [path.parent / written, *(folder / written for folder in path.parent.parents)]
        if Path(written).parent.name == path.parent.name:
            candidates.append(path.parent / Path(written).name)
        for shard in dict.fromkeys(candidates):
            watch(shard)
            if shard.is_file():
                yield from _from_records(tables.read_parquet(shard, COLUMNS), shard)
                break
        else:
            yield LeftOut(f"{path}:{number}", f"the shard {path.parent / written} does not exist")


def _has_bars(path: Path) -> bool:
    return any("|" in line for _, line in itertools.islice(numbered_lines(path), 30))


def _read_ljspeech(path: Path, watch: Watch) -> Utterances:
    """`id|text` or `id|text|normalized text`, without quoting, and the audio in `wavs/`."""
    for folder in (path.parent, path.parent / "wavs"):
        watch(folder)
    in_body = False
    for number, line in numbered_lines(path):
        place, cells = f"{path}:{number}", [cell.strip() for cell in line.split("|")]
        if cells[0].startswith('"'):  # a spreadsheet quoted every cell
            cells = [cell.strip() for cell in tables.split_cells(line, "|")]
        if not any(cells):
            continue
        is_header = tables.plain_name(cells[0]) in ("id", "name", "file", "filename", "file_name", "utt")
        if not in_body and (is_header or not any(cells[1:])) and not _ljspeech_audio(cells[0], path.parent).exists():
            continue  # a title or a header
        in_body = True
        try:
            if is_garbled(line):
                raise BadRow(NOT_UTF8)
            if _RESAVED_AS_CSV.search(line):
                raise BadRow("a spreadsheet has saved this as CSV and changed the text. Save it with | between cells")
            if len(cells) < 2 or any(cells[3:]):
                raise BadRow(f"expected `id|text` or `id|text|normalized text`, found {len(cells)} cell(s)")
            text = "".join(cells[2:3]) or cells[1]
            yield Utterance(place, cells[0], text, Clip(_ljspeech_audio(cells[0], path.parent)))
        except BadRow as error:
            yield LeftOut(place, str(error), id=cells[0][:200])


def _ljspeech_audio(name: str, folder: Path) -> Path:
    suffixes = [""] if name.lower().endswith(AUDIO_SUFFIXES) else [*AUDIO_SUFFIXES, ".WAV"]
    name = name.replace("\x00", "")[:250]
    candidates = (audio_path(name + suffix, parent) for parent in (folder / "wavs", folder) for suffix in suffixes)
    return next((path for path in candidates if os.path.isfile(path)), folder / "wavs" / (name + suffixes[0]))  # noqa: PTH113


def _read_loose_files(root: Path, watch: Watch) -> Utterances:
    """Audio files with a transcript of the same name beside each, at any depth; or else Parquet shards."""
    found_audio, shards = False, []
    for folder, names in _walk(root, watch):
        by_lower_case = {name.lower(): name for name in names}
        present = set(names)
        used: set[str | None] = set()
        for name in names:
            stem, suffix = os.path.splitext(name)  # noqa: PTH122
            if suffix.lower() in (*AUDIO_SUFFIXES, *UNREADABLE_SUFFIXES):
                found_audio = True
                wanted = [stem + ending for ending in (*_TRANSCRIPT_SUFFIXES, f"{suffix}.txt")]
                beside = [other if other in present else by_lower_case.get(other.lower()) for other in wanted]
                used.update(beside, [f"{stem}.original.txt"])
                yield _with_transcript(folder / name, next(filter(None, beside), None), root, watch)
            elif suffix.lower() == ".parquet":
                shards.append(folder / name)
        for name in names if used else ():
            if name.lower().endswith(_TRANSCRIPT_SUFFIXES) and name not in used:
                yield LeftOut(str(folder / name), "no audio file of this name", malformed=False)  # it may be a README
    if not (found_audio or shards):
        raise DataError(
            f"{root} holds no audio files, wav.scp, metadata.csv or data.list. For a JSONL or CSV, name the file itself"
        )
    for shard in [] if found_audio else shards:
        yield from _read_file(shard, watch)


def _walk(root: Path, watch: Watch) -> Iterator[tuple[Path, list[str]]]:
    """In sorted order, without hidden files and run folders, and through each linked folder once."""
    visited = set()

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(root, followlinks=True, onerror=fail):
        folder = Path(parent)
        if folder.resolve() in visited or (run_folder.RECORD in names and run_folder.LOGS in folders):
            folders.clear()
            continue
        visited.add(folder.resolve())
        watch(folder)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield folder, sorted(name for name in names if not name.startswith("."))


def _with_transcript(audio: Path, transcript_name: str | None, root: Path, watch: Watch) -> Utterance | LeftOut:
    name = audio.relative_to(root).with_suffix("").as_posix()
    if transcript_name is None:
        return LeftOut(str(audio), "no .txt or .lab of the same name beside it", id=name)
    transcript = audio.with_name(transcript_name)
    watch(transcript)
    try:
        if transcript.exists() and transcript.stat().st_size > _MAX_TRANSCRIPT_BYTES:
            return LeftOut(f"{transcript}:1", "over 1 MiB: this is not one utterance's transcript", id=name)
        return Utterance(f"{transcript}:1", name, read_text(transcript), Clip(audio), audio_place=str(audio))
    except UserError as error:
        place, _, reason = str(error).rpartition(": ")
        return LeftOut(place, reason, id=name)
