"""Compressed audio is read sample for sample, and audio that teaches nothing is refused."""

import shutil

import av
import numpy as np
import pytest
import soundfile
import torch

from data_prep.cosyvoice.passes import DataSettings
from data_prep.cosyvoice.prepare import prepare
from data_prep.prepared import PreparedData
from data_prep.recordings.tape import playing
from data_prep.rows import BadRow
from data_prep.speech.audio import Clip
from tests.speech_files import tone, write_files
from trainyard import data_rules
from trainyard.errors import DataError

RATE = 48000
SWEEP = tone(220, seconds=3, rate=RATE).astype(np.float32)


def write_sweep(path):
    codec = {".m4a": "aac", ".webm": "libopus"}.get(path.suffix)
    if codec is None:
        soundfile.write(path, SWEEP, RATE)
        return path
    # With its index in front, a cut m4a still opens.
    with av.open(path, "w", options={"movflags": "faststart"} if codec == "aac" else {}) as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(SWEEP[None], format="fltp", layout="mono")
        frame.sample_rate = RATE
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("suffix", [".m4a", ".webm"])
def test_ffmpegs_formats_whole_and_in_part(suffix, tmp_path):
    path = write_sweep(tmp_path / f"a{suffix}")
    whole = Clip(path).read(RATE).numpy()
    assert len(whole) == pytest.approx(len(SWEEP), abs=0.03 * RATE)
    assert np.abs(whole[2000:140000] - SWEEP[2000:140000]).mean() < 0.01
    part = Clip(path.read_bytes(), 1.5, 2).read(RATE).numpy()
    # WebM keeps times in milliseconds, so a part may be that far off.
    errors = [np.abs(part - SWEEP[start : start + 24000]).mean() for start in range(72000 - 48, 72000 + 49)]
    assert min(errors) < 0.01


@pytest.mark.parametrize("suffix", [".wav", ".aiff", ".flac", ".mp3", ".ogg", ".m4a", ".webm"])
def test_a_half_copied_file_is_refused(suffix, tmp_path):
    path = write_sweep(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(BadRow, match="cut short"):
        Clip(path).read(RATE)


def test_a_playlist_under_an_audio_name_opens_nothing(tmp_path):
    write_sweep(tmp_path / "other.m4a")
    (tmp_path / "a.m4a").write_text("ffconcat version 1.0\nfile other.m4a\n")
    with pytest.raises(BadRow, match="not readable"):
        Clip(tmp_path / "a.m4a").probe()


def test_all_useless_audio_is_named_at_once(tmp_path):
    sound = tone(300)
    faults = {
        "antiphase": (np.stack([sound, -sound], axis=1), "cancel"),
        "click": (sound[:50], "too short"),
        "huge": (sound * 1e30, "full scale"),
        "offset": (np.full(6400, 0.2), "silent"),
        "silence": (np.zeros(6400), "silent"),
        "unscaled": (sound * 2**15, "full scale"),
    }
    sounds = {"quiet": sound / 300, "one-sided": np.stack([sound, 0 * sound], axis=1), "wordy": sound}
    for name, samples in {**sounds, **{name: samples for name, (samples, _) in faults.items()}}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16000, "FLOAT")
        write_files(tmp_path, {f"{name}.txt": "Far too many words. " * 9 if name == "wordy" else "Go."})
    write_files(tmp_path, {"gone.wav": "RIFF", "gone.txt": "Go."})

    settings = DataSettings([str(tmp_path)], eval_ratio=0, codec_size=4)
    with pytest.raises(DataError) as raised:
        prepare(settings, None, None, 1)
    reasons = {row["id"]: row["reason"] for row in raised.value.report["train"]["left_out"]}
    assert reasons.keys() == {*faults, "gone", "wordy"}
    assert "too short for the text" in reasons["wordy"]
    assert all(cause in reasons[name] for name, (_, cause) in faults.items())

    settings.skip_bad_rows = True
    data = PreparedData.open(prepare(settings, None, None, 1))
    assert sorted(data.train.rows["id"]) == ["one-sided", "quiet"]


def write_long(path, codec, seconds=36, rate=16000, bit_rate=16000, **options):
    """Bursts of a tone in noise, at a bit rate so low that each frame needs those before it."""
    times = np.arange(seconds * rate) / rate
    noise = np.random.default_rng(0).normal(0, 0.03, len(times))
    samples = (0.3 * np.sin(2 * np.pi * (300 * times + 20 * np.sin(times))) + noise) * (np.sin(2 * times) > -0.8)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="fltp", layout="mono")
        frame.sample_rate = rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(("seconds", "options"), [(36, {}), (36, {"write_xing": "0"}), (12, {})])
def test_a_part_of_an_mp3_equals_that_span_of_a_full_decode(seconds, options, tmp_path):
    path = write_long(tmp_path / "a.mp3", "libmp3lame", seconds, **options)
    whole, rate = soundfile.read(path)
    starts = [0, 0.4, 1.25, 1.5, 7.125, seconds - 1]
    with playing(path) as tape:
        for start in starts:
            np.testing.assert_allclose(tape.read(start, start + 1), whole[int(start * rate) :][:rate], atol=1e-5)
    for start in [*reversed(starts), *starts]:
        part = Clip(path, start, start + 1).read(rate)
        np.testing.assert_allclose(part, whole[int(start * rate) :][:rate], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp3", "libmp3lame"), ("a.m4a", "aac"), ("a.aac", "aac"), ("a.webm", "libopus")]
)
def test_a_long_file_is_opened_once_and_no_part_depends_on_the_others(name, codec, tmp_path, monkeypatch):
    path = write_long(tmp_path / name, codec, 36 if name == "a.mp3" else 12)
    whole = Clip(path).read(16000)
    copy = shutil.copy(path, tmp_path / "copy")
    opened = []
    av_open = av.open
    monkeypatch.setattr(av, "open", lambda *args, **kwargs: opened.append(1) or av_open(*args, **kwargs))
    starts = [9, 2, 5.5, 1, 7]
    parts = [Clip(path, start, start + 1).read(16000) for start in starts]
    assert len(opened) == 1
    for start, part in reversed(list(zip(starts, parts, strict=True))):
        assert torch.equal(part, Clip(copy, start, start + 1).read(16000))
        # AAC makes up its noise, and WebM keeps times in milliseconds.
        near = range(int(16000 * start) - 16, int(16000 * start) + 17)
        assert min((part - whole[first : first + 16000]).abs().mean() for first in near) < 0.04


def test_joined_mp3s_are_read_to_their_end_and_a_half_copied_one_is_refused(tmp_path):
    long = write_long(tmp_path / "a.mp3", "libmp3lame").read_bytes()
    joined = tmp_path / "joined.mp3"
    joined.write_bytes(long + long)
    with playing(joined) as tape:
        assert tape.seconds == pytest.approx(72, abs=0.3)
        np.testing.assert_allclose(tape.read(70, 71), Clip(joined, 70, 71).read(16000), atol=1e-5)
    with pytest.raises(BadRow, match="cut short"):
        Clip(long[: len(long) // 2]).probe()


def test_an_mp3_whose_length_is_guessed_too_short_is_read_to_its_end(tmp_path):
    """Its first frames have the highest bit rate, and no header says how many follow."""
    loud = write_long(tmp_path / "loud.mp3", "libmp3lame", 1, bit_rate=160000, write_xing="0", id3v2_version="0")
    rest = write_long(tmp_path / "rest.mp3", "libmp3lame", 12, write_xing="0", id3v2_version="0")
    path = tmp_path / "a.mp3"
    path.write_bytes(loud.read_bytes() + rest.read_bytes())
    assert soundfile.info(path).duration < 5
    assert len(Clip(path).read(16000)) / 16000 == pytest.approx(13, abs=0.3)
    with playing(path) as tape:
        assert len(tape.read(12, 13)) == 16000


def test_raw_aac_is_read_from_its_start(tmp_path):
    assert len(Clip(write_long(tmp_path / "a.aac", "aac", 1)).read(16000)) / 16000 == pytest.approx(1, abs=0.15)


def test_an_earlier_run_gets_the_samples_that_it_began_with(tmp_path, monkeypatch):
    path = write_long(tmp_path / "a.mp3", "libmp3lame")
    monkeypatch.setattr(data_rules, "_version", data_rules.EARLIER)
    for start in (20, 7):
        with soundfile.SoundFile(path) as file:
            file.seek(start * 16000)
            assert np.array_equal(Clip(path, start, start + 1).read(16000), file.read(16000, "float32"))


def test_audio_that_is_shorter_than_its_row_says_is_refused(tmp_path):
    path = write_sweep(tmp_path / "a.wav")
    for rounded_or_in_milliseconds in (4, 3000):
        Clip(path, stated_seconds=rounded_or_in_milliseconds).read(RATE)
    with pytest.raises(BadRow, match=r"lasts 3\.0 s"):
        Clip(path, stated_seconds=8).read(RATE)
