"""Every format of a corpus, saved every way, gives the same utterances, or names what is wrong."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.cache import ignore
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import Clip
from data_prep.speech.corpus import read_corpus
from tests.speech_files import TEXTS, tone, write_clips, write_jsonl
from trainyard import text_files
from trainyard.errors import UserError


def read(path):
    return list(read_corpus([str(path)], ignore))


def problems(path):
    return [(row.place.rpartition("/")[2], row.reason) for row in read(path) if isinstance(row, LeftOut)]


def delimited(rows, separator=",", **style):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **style).writerows(rows)
    return text.getvalue()


def lines(*rows):
    return "".join(f"{row}\n" for row in rows)


NAMES = [f"clip{index}" for index in range(len(TEXTS))]
PAIRS = list(zip(NAMES, TEXTS, strict=True))
TABLE = [(f"wavs/{name}.wav", text) for name, text in PAIRS]
OBJECTS = [{"audio": audio, "text": text} for audio, text in TABLE]
FORMATS = {  # the files of a format; the first is what the user names
    "jsonl": {"rows.jsonl": lines(*(json.dumps(row, ensure_ascii=False) for row in OBJECTS))},
    "json": {"rows.JSON": json.dumps(OBJECTS, indent=2)},
    "csv": {"rows.csv": delimited([("audio", "text"), *TABLE])},
    "excel": {
        "rows.csv": "sep=;\nMy corpus;\n;\n"
        + delimited([(" Audio", "TEXT"), *TABLE, ("", "")], ";", quoting=csv.QUOTE_ALL)
    },
    "unquoted tsv": {"rows.tsv": lines("path\tsentence", *map("\t".join, TABLE))},
    "windows paths": {
        "rows.csv": delimited([("file name", "transcription"), *((a.replace("/", "\\"), t) for a, t in TABLE)])
    },
    "ljspeech": {".": "", "metadata.csv": lines(*(f"{name}|{text.upper()}|{text}" for name, text in PAIRS))},
    "ljspeech with a title": {
        "metadata.csv": lines("My corpus", "ID|Text", *(f"{name}|{text}" for name, text in PAIRS))
    },
    "ljspeech with speakers": {
        "metadata.csv": delimited([("id", "text", "speaker"), *((*pair, 0) for pair in PAIRS)], "|")
    },
    "kaldi": {
        ".": "",
        "text": lines(*(f"{name}\t{text}" for name, text in PAIRS)),
        "wav.scp": lines(*(f"{name}  wavs/{name}.wav" for name in reversed(NAMES))),
    },
    "beside": {".": "", **{f"wavs/{name}.{'TXT' if name < 'clip2' else 'lab'}": f"{text}\n" for name, text in PAIRS}},
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("form", FORMATS)
def test_formats_agree(form, encoding, newline, tmp_path):
    folder = tmp_path / "my corpus"
    clips = write_clips(folder / "wavs")
    (folder / "wavs/._clip0.wav").write_text("macOS leaves these")
    for name, text in FORMATS[form].items():
        if name != ".":
            (folder / name).write_bytes(text.replace("\n", newline).encode(encoding))
    rows = read(folder / next(iter(FORMATS[form])))
    assert [(row.audio.source, row.text) for row in rows] == list(zip(clips, TEXTS, strict=True))


def test_official_shards_are_found_from_the_recipes_folder(tmp_path):
    clips = write_clips(tmp_path / "wavs")
    folder = tmp_path / "data/train/parquet"
    folder.mkdir(parents=True)
    columns = {
        "utt": NAMES,
        "text": TEXTS,
        "wav": ["/gone.wav"] * 4,
        "audio_data": [clip.read_bytes() for clip in clips],
    }
    pq.write_table(pa.table(columns), folder / "parquet_000000000.tar")
    (folder / "cut.tar").write_bytes((folder / "parquet_000000000.tar").read_bytes()[:500])
    (folder / "data.list").write_text(lines("data/train/parquet/parquet_000000000.tar", "gone.tar", "cut.tar"))
    *rows, missing, cut = read(folder / "data.list")
    assert [(row.id, row.text) for row in rows] == PAIRS
    assert torch.equal(rows[1].audio.read(16000), Clip(clips[1]).read(16000))
    assert missing.place.endswith("data.list:2") and cut.place.endswith("cut.tar:1")


def test_kaldi_tokens_segments_and_mistakes(tmp_path):
    write_clips(tmp_path, ["long take.wav"])
    (tmp_path / "wav.scp").write_text(lines("take long take.wav", "piped sox a.wav -t wav - |"))
    (tmp_path / "segments").write_text(lines("a take 0.1 0.3", "b piped 0 1", "c take 2 1", "untold take 0 0.1"))
    (tmp_path / "text").write_text(lines("a one", "b two", "c three", "a again", "d four"))
    assert read(tmp_path)[0].audio.probe()[:2] == (pytest.approx(0.2), 16000)
    assert [place for place, _ in problems(tmp_path)] == ["segments:2", "segments:3", "text:4", "text:5", "segments:4"]
    assert "never run" in problems(tmp_path)[0][1]

    torch.save({"a": [1, 2], "b": torch.tensor([3]), "d": []}, tmp_path / "utt2speech_token.pt")
    assert [row.speech_tokens for row in read(tmp_path) if not isinstance(row, LeftOut)] == [[1, 2], [3], []]


def test_each_malformed_line_is_named(tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = [
        '{"text": "fine", "speech_tokens": [1, 2.0]}',
        '{"text": "cut',
        "[1]",
        '{"text": "no source"}',
        '{"words": "a", "audio": "a.wav"}',
        '{"text": "a", "speech_tokens": [1.5]}',
        '{"text": "a", "speech_tokens": [[1], [2]]}',
        '{"text": ["a"], "audio": "a.wav"}',
        '{"text": "a", "wav": "a.wav", "path": "b.wav"}',
        '{"text": "caf\xe9", "audio": "a.wav"}',
    ]
    path.write_bytes(lines(*rows).encode("latin-1"))
    assert read(path)[0].speech_tokens == [1, 2]
    assert [place for place, _ in problems(path)] == [f"rows.jsonl:{number}" for number in range(2, 11)]


def test_ljspeech_that_a_spreadsheet_resaved_is_not_misread(tmp_path):
    (tmp_path / "metadata.csv").write_text(lines("a|One, two, three", "b|One,,", 'c|He said," ""no""",'))
    assert [place for place, reason in problems(tmp_path) if "spreadsheet" in reason] == [
        "metadata.csv:2",
        "metadata.csv:3",
    ]


def test_a_stray_quote_or_comma_costs_one_row(tmp_path):
    (tmp_path / "rows.csv").write_text(lines("audio,text", 'a.wav,"open', "b.wav,fine", "c.wav,one, two", "d.wav,last"))
    assert [getattr(row, "text", row.place[-1]) for row in read(tmp_path / "rows.csv")] == ["2", "fine", "4", "last"]
    (tmp_path / "rows.tsv").write_text(lines("audio\ttext", 'a.wav\t"Well', 'b.wav\tso be it"'))
    assert [row.text for row in read(tmp_path / "rows.tsv")] == ['"Well', 'so be it"']


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.csv", "a,b\n1,2\n", "rows.csv:1: expected a header"),
        ("rows.csv", "text,audio,Text\n", "appears twice"),
        ("rows.json", '[\n{"text": "a"},\n{"text": }\n]', "rows.json:3: not JSON"),
        ("rows.jsonl", "x" * 2000, "rows.jsonl:1: the line is longer"),
        ("rows.xlsx", "PK", "not a table"),
    ],
    ids=lambda value: value[:20],
)
def test_unusable_files_say_why(name, content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 1000)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


texts = st.text(st.sampled_from("ab ,;|\t\n\"'\\é你"), min_size=1, max_size=12).filter(
    lambda text: set(text) & set("abé你")
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.tuples(texts, st.lists(st.integers(0, 6560), max_size=4)), min_size=1, max_size=5),
    st.sampled_from(",;"),
)
def test_any_rows_survive_csv_and_jsonl(tmp_path_factory, rows, separator):
    folder = tmp_path_factory.getbasetemp()
    (folder / "any.csv").write_text(delimited([("text", "speech_tokens"), *rows], separator), encoding="utf-8")
    write_jsonl(folder / "any.jsonl", [{"text": text, "speech_tokens": tokens} for text, tokens in rows])
    for name in ("any.csv", "any.jsonl"):
        assert [(row.text, row.speech_tokens) for row in read(folder / name)] == [
            (" ".join(text.split()), tokens) for text, tokens in rows
        ]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(["jsonl", "json", "csv", "ljspeech with a title"]), st.integers(0, 200), st.binary(max_size=6))
def test_damage_never_crashes_a_reader(tmp_path_factory, form, position, junk):
    ((name, text),) = FORMATS[form].items()
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(text.encode()[:position] + junk + text.encode()[position + 2 :])
    try:
        assert all(row.place.startswith(f"{path}:") for row in read(path))
    except UserError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"), [("wav", 8000, 1), ("flac", 44100, 2), ("mp3", 22050, 2), ("ogg", 48000, 1)]
)
def test_audio_of_any_kind_becomes_the_same_mono(suffix, rate, channels, tmp_path):
    samples = tone(440, rate=rate)
    soundfile.write(
        tmp_path / f"a.{suffix}", samples if channels == 1 else np.stack([0.5 * samples, 1.5 * samples], 1), rate
    )
    mono = Clip(tmp_path / f"a.{suffix}").read(16000).numpy()
    assert len(mono) == 6400 and np.abs(mono - tone(440))[400:-400].max() < 0.03


def test_broken_audio_says_why(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), 16000, subtype="FLOAT")
    for name, cause in {"gone": "No such file", "text": "not readable", "empty": "no samples", "nan": "NaN"}.items():
        with pytest.raises(BadRow, match=cause):
            Clip(tmp_path / f"{name}.wav").read(16000)


def test_a_half_copied_wav_is_noticed(tmp_path):
    (clip,) = write_clips(tmp_path, ["a.wav"])
    whole = clip.read_bytes()
    clip.write_bytes(whole[:5000])
    with pytest.raises(BadRow, match="cut short"):
        Clip(clip).probe()
    clip.write_bytes(whole[:40] + b"\xff\xff\xff\x7f" + whole[44:])  # as written to a pipe
    assert Clip(clip).probe().seconds == 0.4


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        ("rows.csv", lines("audio,text", 'a.wav,"I will go.', "b.wav,It is late.", 'c.wav,Good night."'), [2]),
        ("rows.csv", lines("a.wav,Sorted above it", "audio,text", "b.wav,Fine"), [1]),
        ("rows.txt", lines("a|Hello there.", "b|Either|or", "c|And goodbye."), [2]),
        ("rows.txt", lines("a|Hello there.|Hello there.", "b|And goodbye to you.|anna", "c|No.|No."), [2]),
    ],
    ids=["quotes across rows", "row above the header", "stray bar", "speaker among normalized texts"],
)
def test_lookalikes_are_named_instead_of_misread(name, content, places, tmp_path):
    (tmp_path / name).write_text(content)
    assert [place for place, _ in problems(tmp_path / name)] == [f"{name}:{number}" for number in places]


def test_times_are_used_or_refused(tmp_path):
    write_clips(tmp_path, ["a.wav"])
    times = [{"start": 0.1, "end": 0.3}, {"offset": 0.1, "duration": 0.2}, {"duration": "0:01"}]
    rows = read(write_jsonl(tmp_path / "rows.jsonl", [{"audio": "a.wav", "text": "a", **row} for row in times]))
    assert [row.audio.probe().seconds for row in rows] == pytest.approx([0.2, 0.2, 0.4])
    (tmp_path / "a.txt").write_text("0 46797 She had your dark suit")
    (tmp_path / "unrecorded").mkdir()
    (tmp_path / "unrecorded/b.txt").write_text("Its audio was never copied")
    assert [place for place, _ in problems(tmp_path)] == ["a.txt:1", "b.txt"]


def test_a_shards_audio_is_read_only_where_it_is_needed(tmp_path):
    tokens = [None if index == 70 else [index] for index in range(100)]
    columns = {"text": ["a"] * 100, "speech_token": tokens, "audio_data": [bytes([index]) for index in range(100)]}
    pq.write_table(pa.table(columns), tmp_path / "parquet_000000000.tar")
    rows = list(read_corpus([str(tmp_path)], ignore, always_audio=False))
    assert [row.speech_tokens for row in rows] == tokens
    assert {index: row.audio.source[0] for index, row in enumerate(rows) if row.audio} == {
        i: i for i in [*range(8), 70]
    }
