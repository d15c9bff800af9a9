"""Alignments in every layout give the same frames and phones, or a message that names the cause."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.ernie_sat.alignment import Timed, fitted, with_named_pauses
from data_prep.ernie_sat.lexicon import Lexicon
from data_prep.ernie_sat.masking import log_mel_of
from data_prep.ernie_sat.prepare import SAMPLE, DataSettings, prepare
from data_prep.ernie_sat.textgrid import read_textgrid
from data_prep.prepared import PreparedData
from modeling.ernie_sat.config import Features
from modeling.ernie_sat.statistics import Statistics
from tests.aligned_files import PHONES, textgrid, write_aligned
from tests.speech_files import write_jsonl
from trainyard.errors import DataError, UserError

EXPECTED = (["B", "IY1", "sp", "ʃ", "spl", "AA1"], [8, 16, 8, 8, 16, 16])
LINE = "one|speaker|sil 16 B 8 IY1 16 sp 8 ʃ 8 sp 16 AA1 16 sp 3 sil 5\n"


def prepared(source, eval_data=(), skip=False, eval_ratio=0, **options):
    settings = DataSettings([str(source)], [*map(str, eval_data)], eval_ratio, skip_bad_rows=skip, **options)
    return PreparedData.open(prepare(settings, None, 2))


def aligned(data):
    (row,) = data.train.rows
    return row["phones"], row["durations"]


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_textgrids(encoding, short, tmp_path):
    data = prepared(write_aligned(tmp_path / "my corpus", encoding=encoding, short=short))
    assert aligned(data) == EXPECTED
    assert [word.label for word in read_textgrid(tmp_path / "my corpus/one.TextGrid").words][3] == '"sh"'


def test_silence_is_cut_from_the_frames_too(tmp_path):
    whole, cut = (prepared(write_aligned(tmp_path), cut_sil=choice).train.rows[0] for choice in (False, True))
    assert whole["durations"] == [16, *EXPECTED[1], 9] and whole["phones"][::7] == ["sil", "sil"]
    assert torch.equal(log_mel_of(whole)[16:-9], log_mel_of(cut))


def test_alignments_from_elsewhere_follow_the_speaker(tmp_path):
    for speaker, phone in (("a", "B"), ("b", "zh")):
        write_aligned(tmp_path / "audio" / speaker, phones=[(phone, 1.2)])
    shutil.copytree(tmp_path / "audio", tmp_path / "grids", ignore=shutil.ignore_patterns("*.wav"))
    for grid in tmp_path.glob("audio/*/*.TextGrid"):
        grid.unlink()
    rows = prepared(tmp_path / "audio", alignments=[str(tmp_path / "grids")]).train.rows
    assert [(row["id"], row["phones"]) for row in rows] == [("a/one", ["B"]), ("b/one", ["zh"])]


@pytest.mark.parametrize("given", ["", "durations.txt"])
def test_durations(given, tmp_path):
    (write_aligned(tmp_path) / "one.TextGrid").unlink()
    (tmp_path / "durations.txt").write_text(f"\ufeff\r\n{LINE}", encoding="utf-8")
    assert aligned(prepared(tmp_path / given)) == EXPECTED


def test_raw_and_norm_dumps_that_have_moved(tmp_path):
    log_mel = log_mel_of(prepared(write_aligned(tmp_path / "audio")).train.rows[0]).numpy()
    statistics = np.stack([log_mel.mean(0), log_mel.std(0)])
    kinds = {
        "raw": (log_mel, {"phones": EXPECTED[0]}),
        "norm": ((log_mel - statistics[0]) / statistics[1], {"text": [*range(6)]}),
    }
    for kind, (frames, fields) in kinds.items():
        folder = tmp_path / "dump/dev" / kind
        (folder / "data_speech").mkdir(parents=True)
        np.save(folder / "data_speech/one_speech.npy", frames)
        row = {"utt_id": "one", "speech": "/gone/data_speech/one_speech.npy", "durations": EXPECTED[1], **fields}
        write_jsonl(folder / "metadata.jsonl", [row, row])
    with pytest.raises(DataError, match=r"phone_id_map\.txt"):
        prepared(tmp_path / "dump/dev/norm")
    (tmp_path / "dump/train").mkdir()
    np.save(tmp_path / "dump/train/speech_stats.npy", statistics)
    (tmp_path / "dump/phone_id_map.txt").write_text("".join(f"{phone} {i}\n" for i, phone in enumerate(EXPECTED[0])))
    for source in ("dev", "dev/raw/metadata.jsonl", "dev/norm"):
        data = prepared(tmp_path / "dump" / source)
        assert aligned(data) == EXPECTED and "already" in data.report["train"]["left_out"][0]["reason"]
        np.testing.assert_allclose(log_mel_of(data.train.rows[0]), log_mel, atol=1e-5)
        np.testing.assert_allclose(Statistics.load(data.folder, 80).mel, statistics, atol=1e-4)


def test_statistics_come_from_the_training_rows_alone(tmp_path):
    for index in range(4):
        write_aligned(tmp_path, f"clip{index}", hertz=300 * (index + 1), phones=[(f"p{index}", 1.2)])
    data = prepared(tmp_path, eval_ratio=0.25)
    measured = Statistics.load(data.folder, 80)
    torch.testing.assert_close(measured.mel[0], torch.cat([*map(log_mel_of, data.train.rows)]).mean(0))
    ((unseen,),) = data.eval.rows["phones"]
    assert len(measured.durations) == 3 and unseen in data.report["eval"]["notes"][0]["note"]


def test_each_fault_is_named(tmp_path):
    write_aligned(tmp_path, "good")
    write_aligned(tmp_path, "longer", seconds=2)
    write_aligned(tmp_path, "many", seconds=10, phones=[("B", (index + 1) / 50) for index in range(500)])
    write_aligned(tmp_path, "silent", phones=[("", 1.2)])
    (write_aligned(tmp_path, "unaligned") / "unaligned.TextGrid").unlink()
    (write_aligned(tmp_path, "unheard") / "unheard.wav").unlink()
    (write_aligned(tmp_path, "comma") / "comma.TextGrid").write_text(textgrid().replace("= 0.2", "= 0,2"))
    (write_aligned(tmp_path, "tiers") / "tiers.TextGrid").write_text(textgrid().replace("phones", "michael"))
    with pytest.raises(DataError, match=r"comma\.TextGrid:17: expected a number"):
        prepared(tmp_path)
    report = prepared(tmp_path, skip=True).report["train"]
    causes = {
        "comma": "0,2",
        "longer": "covers 1.20 s, but the audio has 2.01 s",
        "many": "limit of 499",
        "silent": "no speech",
        "tiers": "words, michael",
        "unaligned": "no unaligned.TextGrid",
        "unheard": "no audio file",
    }
    assert report["rows_kept"] == 1 and [row["id"] for row in report["left_out"]] == list(causes)
    assert all(causes[row["id"]] in row["reason"] for row in report["left_out"]), report


def test_plain_transcripts_are_aligned(tmp_path):
    texts = {
        "right": "“The RED train leaves from track 1.”",
        "short": "The red train",
        "unknown": "The red trainyardx leaves from track one.",
    }
    for name, text in texts.items():
        soundfile.write(tmp_path / f"{name}.wav", *soundfile.read(SAMPLE.parent / "wavs/000.ogg"))
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    data = prepared(tmp_path, skip=True)
    assert " ".join(aligned(data)[0]) == "DH AH R EH D T R EY N L IY V Z F R AH M T R AE K W AH N"
    short, unknown = (row["reason"] for row in data.report["train"]["left_out"])
    assert "does not match" in short and "unknown word(s): trainyardx" in unknown
    (tmp_path / "words.dict").write_text("TRAINYARDX  T R EY1 N\n")
    rows = prepared(tmp_path, skip=True, lexicon=[str(tmp_path / "words.dict")], known_phones=["EY1"]).train.rows
    assert rows[0]["durations"] == rows[1]["durations"] and "EY1" in rows[1]["phones"]


def test_words(tmp_path):
    (tmp_path / "words").write_text(
        "你好 n i3 h ao3\n你 n i3\n们\tm en5\na.m. 0.9 0.1 EY EH M\nwell W EH L\nwell(2) W L\n"
    )
    lexicon = Lexicon([tmp_path / "words"])
    assert lexicon.words("Well-known, (A.M.) 你们，你好 1,000") == [
        "well",
        "known",
        ",",
        "a.m.",
        ",",
        "你",
        "们",
        ",",
        "你好",
        "1,000",
    ]
    assert (lexicon.entries["a.m."], lexicon.entries["well"]) == (["EY", "EH", "M"], ["W", "EH", "L"])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["", "sp", "sil", "B"]), st.integers(0, 30)), min_size=1), st.integers(-3, 8))
def test_pauses_and_fitting_keep_the_phones(entries, surplus):
    timed = with_named_pauses([Timed("A", 5), *map(Timed._make, entries)])
    frames = 5 + sum(length for _, length in entries) + surplus
    result = fitted(timed, frames, Features())
    assert sum(each.frames for each in result) == frames and min(each.frames for each in result) >= 0
    assert [each.phone for each in result].count("B") == [phone for phone, _ in entries].count("B")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, len(textgrid()) - 4), st.sampled_from(["", '"', "x", "-1e99"]))
def test_a_damaged_textgrid_reads_whole_or_is_named(tmp_path_factory, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.TextGrid"
    path.write_text(textgrid()[:cut] + inserted)
    try:
        assert len(read_textgrid(path).phones) == len(PHONES)
    except UserError as error:
        assert str(error).startswith(f"{path}:")


def test_a_changed_textgrid_is_read_again(tmp_path):
    first = prepared(write_aligned(tmp_path))
    (tmp_path / "one.TextGrid").write_text(textgrid().replace("IY1", "IH1"))
    second = prepared(tmp_path)
    assert "IH1" in json.dumps(aligned(second)) and first.train.fingerprint != second.train.fingerprint
