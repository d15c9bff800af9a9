"""Alignments in every format give the same frames and phones, or a message that names the cause."""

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
from data_prep.ernie_sat.speech_data import show_alignment
from data_prep.ernie_sat.textgrid import read_textgrid
from data_prep.prepared import PreparedData
from modeling.ernie_sat.config import Features
from modeling.ernie_sat.statistics import Statistics
from tests.aligned_files import PHONES, textgrid, write_aligned
from tests.speech_files import write_clips, write_jsonl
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


def warned(data):
    return {each["message"]: [place.rpartition("/")[2] for place in each["places"]] for each in data.report["warnings"]}


def test_a_textgrid_may_leave_out_its_last_pause(tmp_path):
    without_it = textgrid(PHONES[:-1]).replace("xmax = 1.1\ntiers", "xmax = 1.6\ntiers")
    (write_aligned(tmp_path, seconds=1.6) / "one.TextGrid").write_text(without_it, encoding="utf-8")
    assert aligned(prepared(tmp_path)) == EXPECTED
    write_clips(tmp_path, ["one.wav"])
    with pytest.raises(DataError, match=r"covers 1\.10 s, but the audio has 0\.41 s"):
        prepared(tmp_path)


def test_a_textgrid_with_more_than_it_declares_is_refused(tmp_path):
    (tmp_path / "a.TextGrid").write_text(textgrid().replace("size = 8", "size = 7"), encoding="utf-8")
    with pytest.raises(DataError, match="more tiers or intervals"):
        read_textgrid(tmp_path / "a.TextGrid")


def test_the_first_microphone_is_used_where_there_is_no_second(tmp_path):
    for name in ("a_mic1", "a_mic2", "b_mic1", "c_mic1"):
        write_aligned(tmp_path, name)
    (tmp_path / "c_mic1.TextGrid").rename(tmp_path / "c.TextGrid")
    data = prepared(tmp_path)
    assert list(data.train.rows["id"]) == ["a_mic2", "b_mic1", "c_mic1"]
    reasons = [row["reason"] for row in data.report["train"]["left_out"]]
    assert reasons == ["the same utterance is taken from a_mic2.wav", "its recording is left out"]


def test_speakers_whose_folders_have_one_name_keep_their_own_alignments(tmp_path):
    for speaker in ("a", "b", "c"):
        write_aligned(tmp_path / speaker / "wavs", phones=[(speaker, 1.2)])
    (tmp_path / "a/wavs/one.TextGrid").unlink()
    rows = prepared(tmp_path, skip=True).train.rows
    assert [(row["id"], row["phones"]) for row in rows] == [("b/wavs/one", ["b"]), ("c/wavs/one", ["c"])]


def test_what_is_passed_over_is_in_the_warnings(tmp_path):
    write_aligned(tmp_path / "audio/train")
    write_aligned(tmp_path / "audio/more", "two", hertz=500)
    write_aligned(tmp_path / "spare", "three")
    (tmp_path / "audio/train/one.lab").write_text("bee sh ah")
    (tmp_path / "audio/more/two.TextGrid").write_text(textgrid().replace('"words"', '"tones"'), encoding="utf-8")
    found = warned(prepared(tmp_path / "audio", alignments=[str(tmp_path)]))
    assert sorted(found.values()) == [["one.lab"], ["three.TextGrid:1"], ["two.TextGrid"]], found


def test_a_list_with_paths_finds_its_alignments(tmp_path):
    write_aligned(tmp_path / "wavs")
    (tmp_path / "voice.list").write_text("wavs/one.wav|anna|EN|Bee, sh, ah.\n")
    assert aligned(prepared(tmp_path / "voice.list", alignments=[str(tmp_path / "wavs")])) == EXPECTED


@pytest.mark.parametrize(("value", "cause"), [(-10, "silent"), (1e20, "not the logarithm")])
def test_a_dump_of_useless_mels_is_refused(value, cause, tmp_path):
    (tmp_path / "train/raw").mkdir(parents=True)
    np.save(tmp_path / "train/raw/a.npy", np.full((9, 80), value, np.float32))
    write_jsonl(tmp_path / "train/raw/metadata.jsonl", [{"speech": "a.npy", "phones": ["B"], "durations": [9]}])
    with pytest.raises(DataError, match=cause):
        prepared(tmp_path / "train")


def test_an_example_is_shown_with_its_words_and_its_phones_drawn(tmp_path):
    (row,) = prepared(write_aligned(tmp_path)).train.rows
    shown = show_alignment(row, Features())
    assert (shown["text"], shown["labels"], shown["seconds"]) == ('bee "sh" ah', EXPECTED[0], 0.9)
    is_line = (np.asarray(shown["image"])[10] == (0, 191, 255)).all(axis=1)
    assert (np.flatnonzero(is_line) / 3).tolist() == [0, 8, 24, 32, 40, 56]
    del row["text"]  # The first release prepared none.
    assert show_alignment(row, Features())["text"] == " ".join(EXPECTED[0])
