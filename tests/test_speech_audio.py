"""Compressed audio is read sample for sample, and audio that teaches nothing is refused."""

import av
import numpy as np
import pytest
import soundfile

from data_prep.cosyvoice.prepare import DataSettings, prepare
from data_prep.prepared import PreparedData
from data_prep.rows import BadRow
from data_prep.speech.audio import Clip
from tests.speech_files import tone, write_files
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
    assert reasons.keys() == {*faults, "gone"}
    assert all(cause in reasons[name] for name, (_, cause) in faults.items())

    settings.skip_bad_rows = True
    data = PreparedData.open(prepare(settings, None, None, 1))
    assert sorted(data.train.rows["id"]) == sorted(sounds)
    assert [(each["count"], each["places"]) for each in data.report["warnings"]] == [(1, [f"{tmp_path}/wordy.txt:1"])]
