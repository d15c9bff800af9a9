"""However a corpus is damaged, each line and file of it is an example, blank, or in the report."""

import json
import random
from pathlib import Path

import pytest

from data_prep.cache import ignore
from data_prep.data_warnings import collecting_warnings
from data_prep.ernie_sat.corpus import CorpusReader, parse_durations
from data_prep.ernie_sat.dumps import DumpReader
from data_prep.ernie_sat.textgrid import read_textgrid
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.reading import PLAIN
from tests.aligned_files import textgrid
from tests.speech_files import Read
from trainyard.errors import UserError

SEEDS = range(40)
NAMES = [f"u{index}" for index in range(8)]
JUNK = ["", "  ", "junk", "# a note", "u99 stray words", "u98|Stray words.", "\udcff", 'cut"}', "a,b,c,d,e"]


def said(name):
    return f"This is {name}."


def audio(pattern):
    return {pattern.format(name): "" for name in NAMES}


def each(pattern):
    return [pattern.format(name, said(name)) for name in NAMES]


# A list is a file of lines, and a string any other file.
TRANSCRIBED = {
    "csv": {"metadata.csv": ["audio,text", *each("{}.wav,{}")], **audio("{}.wav")},
    "jsonl": {"train/metadata.jsonl": each('{{"audio": "{}.wav", "text": "{}"}}'), **audio("train/{}.wav")},
    "ljspeech": {"metadata.csv": each("{0}|{1}|{1}"), **audio("wavs/{}.wav")},
    "speakers": {"metadata.csv": each("{}|{}|anna"), **audio("wavs/{}.wav")},
    "gpt-sovits": {"metadata.csv": each("{}.wav|anna|EN|{}"), **audio("{}.wav")},
    "kaldi": {"text": each("{} {}"), "wav.scp": each("{0} {0}.wav"), **audio("{}.wav")},
    "kaldi segments": {
        "text": each("{} {}"),
        "segments": each("{0} {0}-take 0 1"),
        "wav.scp": each("{0}-take {0}.wav"),
        **audio("{}.wav"),
    },
    "loose": {**audio("s/{}.wav"), **{f"s/{name}.txt": said(name) for name in NAMES}},
    "vctk": {**audio("wav48/s/{}.wav"), **{f"txt/s/{name}.txt": said(name) for name in NAMES}},
    "librispeech": {"s/s.trans.txt": each("{} {}"), **audio("s/{}.flac")},
}


def write_damaged(folder, files, seed):
    """Drops some files and lines, and adds junk, copies and stray files. Returns each file's non-blank lines."""
    chance = random.Random(seed)
    strays = chance.sample(["notes.doc", "extra/u0.json", "s/u77.txt", "u78.wav", "extra/old.csv"], 2)
    lines_by_file = {}
    for name, content in {**dict.fromkeys(strays, "stray"), **files}.items():
        lines = []
        if isinstance(content, list):
            for line in content:
                if chance.random() < 0.2:
                    lines.append(chance.choice([*JUNK, *lines[1:]]))
                if line == "audio,text" or chance.random() < 0.9:
                    lines.append(line)
            content = "\n".join(lines)
        elif chance.random() < 0.1:
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode(errors="surrogateescape"))
        lines_by_file[folder / name] = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    return lines_by_file


def unaccounted(lines_by_file, places, warnings, is_used=lambda path, line: False):
    places = {*map(str, places), *(place for warning in warnings for place in warning["places"])}
    missing = []
    for path, lines in lines_by_file.items():
        if str(path) in places and not lines:
            continue
        for number, line in lines.items() or [(1, "")]:
            if f"{path}:{number}" not in places and not is_used(path, line):
                missing.append(f"{path.name}:{number}: {line!r}")
    return missing


@pytest.mark.parametrize("name", TRANSCRIBED)
def test_transcribed_corpora(name, tmp_path):
    kept = 0
    for seed in SEEDS:
        folder = tmp_path / str(seed)
        lines_by_file = write_damaged(folder, TRANSCRIBED[name], seed)
        read = Read.of(folder)
        places = [row.place for row in (*read.rows, *read.left_out)]
        places += [place for row in read.rows for place in (row.audio.source, row.audio_place)]
        names = {row.id for row in (*read.rows, *read.left_out)}

        def is_used(path, line, names=names):
            """A Kaldi utterance is spread over several files, and its one place speaks for all its lines."""
            key = line.partition(" ")[0].removesuffix("-take")
            return line == "audio,text" or (path.name in ("text", "wav.scp", "segments") and key in names)

        assert unaccounted(lines_by_file, places, read.warnings, is_used) == [], seed
        for row in read.rows:
            if row.audio.source.stem in NAMES:
                assert row.text == said(row.audio.source.stem), seed
                kept += 1
    assert kept > len(SEEDS) * len(NAMES) / 2


def test_a_forgotten_line_and_file_would_be_noticed():
    lines_by_file = {Path("list"): {1: "used", 2: "forgotten"}, Path("a.wav"): {}}
    assert unaccounted(lines_by_file, ["list:1"], []) == ["list:2: 'forgotten'", "a.wav:1: ''"]


SPEAKERS = [(speaker, name) for speaker in ("anna", "bob") for name in NAMES[:4]]
RECORDINGS = {f"wav/{speaker}/{name}.wav": "" for speaker, name in SPEAKERS}
ALIGNED = {
    "beside": {**RECORDINGS, **{f"wav/{s}/{n}.TextGrid": textgrid([(s + n, 1)]) for s, n in SPEAKERS}},
    "apart": {**RECORDINGS, **{f"grids/{s}/{n}.TextGrid": textgrid([(s + n, 1)]) for s, n in SPEAKERS}},
    "durations": {**RECORDINGS, "durations.txt": [f"{n}|{s}|{s}{n} 80" for s, n in SPEAKERS]},
}


@pytest.mark.parametrize("name", ALIGNED)
def test_aligned_corpora(name, tmp_path):
    kept = 0
    for seed in SEEDS:
        folder = tmp_path / str(seed)
        lines_by_file = write_damaged(folder, ALIGNED[name], seed)
        with collecting_warnings() as warnings:
            rows = list(CorpusReader([], ignore).read(folder, PLAIN))
        paired = [row for row in rows if not isinstance(row, LeftOut)]
        places = [*(row.place for row in rows), *(row.audio.source for row in paired)]
        assert unaccounted(lines_by_file, places, warnings.as_list()) == [], seed
        for row in paired:
            stored = row.alignment
            try:
                timed = parse_durations(stored.line[1]) if stored.line else read_textgrid(stored.path).phones
            except (BadRow, UserError):
                continue
            assert timed[0][0] == row.audio.source.parent.name + row.audio.source.stem, seed
            kept += 1
    assert kept > len(SEEDS) * len(SPEAKERS) / 2


def test_dumps(tmp_path):
    rows = [{"utt_id": name, "speech": f"/gone/{name}.npy", "phones": [name], "durations": [3]} for name in NAMES]
    for seed in SEEDS:
        folder = tmp_path / str(seed)
        files = {"metadata.jsonl": [json.dumps(rows[0]), *map(json.dumps, rows)], **audio("data_speech/{}.npy")}
        written = write_damaged(folder, files, seed)
        lines_by_file = {path: lines for path, lines in written.items() if path.suffix in (".npy", ".jsonl")}
        with collecting_warnings() as warnings:
            found = list(DumpReader(folder / "metadata.jsonl", 80, ignore))
        dumped = [row for row in found if not isinstance(row, LeftOut)]
        places = [*(row.place for row in found), *(row.file for row in dumped)]
        assert unaccounted(lines_by_file, places, warnings.as_list()) == [], seed
        assert dumped and all(row.timed[0].phone == row.file.stem for row in dumped)
