"""Training and editing, end to end."""

import numpy as np
import onnx
import pytest
import soundfile
import torch
from onnx import TensorProto, helper, numpy_helper
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainyard
from data_prep.ernie_sat.prepare import SAMPLE
from inference.ernie_sat.edit_plan import speaking_rate
from inference.ernie_sat.editing import Segment
from scripts import edit_speech
from tests.aligned_files import textgrid, write_aligned
from tests.launching import EDIT, ERNIE_SAT, ROOT, VOCODER, assert_layout, run
from tests.promises import assert_survives_a_kill
from tests.speech_files import write_clips
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

GOLDEN = ROOT / "tests/golden/ernie_sat"
PITCH = {"B": 400, "D": 900, "K": 1700, "S": 3000}
RATE = 22050


def write_tones(folder, name, phones, channels=1):
    """Each phone is a tone of 0.1 s and a word of its own, between two silences of 0.1 s."""
    pitches = np.repeat([0, *map(PITCH.get, phones), 0], RATE // 10)
    noise = np.random.default_rng(0).normal(0, 1e-3, (len(pitches), channels))
    soundfile.write(
        folder / f"{name}.wav",
        0.3 * np.sin(2 * np.pi * pitches.cumsum() / RATE)[:, None] * (pitches[:, None] > 0) + noise,
        RATE,
    )
    tier = [(phone, (index + 1) / 10) for index, phone in enumerate(["", *phones, ""])]
    (folder / f"{name}.TextGrid").write_text(textgrid(tier, tier))
    return folder / f"{name}.wav"


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    for index in range(40):
        write_tones(folder, str(index), generator.choice(list(PITCH), generator.integers(3, 7)))
    (folder / "words.dict").write_text("".join(f"{phone} {phone}\n" for phone in PITCH) + "odd Q\n")
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 32, "postnet_channels": 8}
    steps = {"global_batch_tokens": 300, "max_steps": 120, "learning_rate": 1e-2}
    return run(ERNIE_SAT, folder / "run", train_data=folder, mlm_prob=0.4, mean_phn_span=1, **shape, **steps)


@pytest.fixture
def edit(tones, tmp_path):
    recording = write_tones(tmp_path, "in", "BDKSB", channels=2)

    def call(new_text, **options):
        files = {"input": recording, "textgrid": recording.with_suffix(".TextGrid"), "output": tmp_path / "out.wav"}
        given = {name: str(path) for name, path in {"model": tones.path / "final", **files}.items()}
        lexicon = [str(tones.path.parent / "words.dict")]
        edit_speech.main(edit_speech.Options(new_text=new_text, lexicon=lexicon, overwrite=True, **given | options))
        return soundfile.read(recording, dtype="int16")[0], soundfile.read(tmp_path / "out.wav", dtype="int16")[0]

    return call


def heard(samples):
    parts = np.array_split(samples[:, 0], round(len(samples) / RATE * 10))
    pitches = [
        np.abs(np.fft.rfft(part[400:-400], RATE)).argmax() for part in parts if np.abs(part[400:-400]).max() > 500
    ]
    return "".join(min(PITCH, key=lambda phone: abs(PITCH[phone] - pitch)) for pitch in pitches)


@pytest.mark.parametrize(
    ("new_text", "tenths_before", "tenths_after"),
    [("b d b s b", 3, 3), ("B D S K S B", 3, 4), ("b d s b", 2, 2), ("b k k s d", 2, 1), ("b d k s b k", 6, 1)],
    ids=["replace", "insert", "delete", "two places", "append"],
)
def test_an_edit_says_the_new_text_and_leaves_the_rest(new_text, tenths_before, tenths_after, edit):
    original, edited = edit(new_text)
    assert heard(edited) == new_text.upper().replace(" ", "")
    before, after = (tenths * RATE // 10 - 112 for tenths in (tenths_before, tenths_after))
    assert (edited[:before] == original[:before]).all() and (edited[-after:] == original[-after:]).all()


def test_a_continuation_is_only_the_new_speech(edit, tmp_path):
    _, continued = edit("k d", task="continue", mel_output=str(tmp_path / "mel.npy"))
    assert heard(continued) == "KD" and np.load(tmp_path / "mel.npy").shape == (16, 80)
    assert len(edit("k d", task="continue", duration_scale=2)[1]) == 2 * len(continued)


def test_the_api_edits_an_array_as_the_script_edits_a_file(tones, edit, tmp_path):
    recording, expected = edit("b d b s b")
    editor = trainyard.load(tones.path / "checkpoint-120", trainyard.SpeechEditor)
    files = {"textgrid": tmp_path / "in.TextGrid", "lexicon": [tones.path.parent / "words.dict"]}
    edited = editor((recording, RATE), new_text="b d b s b", **files)
    assert edited.sample_rate == RATE and np.abs(edited.samples * 32768 - expected).max() <= 2


def test_the_speaking_rate_is_a_trimmed_mean():
    segments = [Segment("B", frames) for frames in (1, 1, 6, 8, 10, 90, 90)]
    assert speaking_rate([*segments, Segment("sp", 500)], {"B": 4, "sp": 1}) == 2
    assert speaking_rate(segments[:4], {"B": 4}) == 1


def test_the_users_vocoder(edit, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def speak(mel):\n    return mel.new_full((len(mel) * 300,), 0.25)\nshort = len\n"
    )
    assert np.median(edit("k d", task="continue", vocoder=f"{tmp_path}/mine.py:speak")[1]) == pytest.approx(8192, abs=2)
    with pytest.raises(UserError, match="300 finite samples a frame"):
        edit("k d", task="continue", vocoder=f"{tmp_path}/mine.py:short")

    # It gives each frame's mean standardised bin, which the statistics make -0.5.
    np.save(tmp_path / "feats_stats.npy", np.stack([np.full(80, 5e5), np.full(80, 1e6)]))
    mel, audio = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["frames", width])
        for name, width in (("mel", 80), ("audio", 300))
    )
    weights = numpy_helper.from_array(np.full((80, 300), 1 / 80, np.float32), "weights")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["mel", "weights"], ["audio"])], "mean", [mel], [audio], [weights]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "v.onnx")
    assert np.median(edit("k d", task="continue", vocoder=str(tmp_path / "v.onnx"))[1]) == pytest.approx(-16384, abs=2)

    # Upstream's graphs standardise the mel themselves, and must not get it done twice.
    means, deviations = np.linspace(-5, -3, 80, dtype=np.float32), np.full(80, 20, np.float32)
    np.save(tmp_path / "feats_stats.npy", np.stack([means, deviations]))
    constants = [weights, numpy_helper.from_array(means, "means"), numpy_helper.from_array(deviations, "deviations")]
    nodes = [
        helper.make_node("Sub", ["mel", "means"], ["centred"]),
        helper.make_node("Div", ["centred", "deviations"], ["standard"]),
        helper.make_node("MatMul", ["standard", "weights"], ["audio"]),
    ]
    graph = helper.make_graph(nodes, "upstream", [mel], [audio], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "u.onnx")
    inside, outside = (edit("k d", task="continue", vocoder=str(tmp_path / name))[1] for name in ("u.onnx", "v.onnx"))
    np.testing.assert_allclose(inside, outside, atol=2)


@pytest.mark.parametrize(
    ("new_text", "message"),
    [
        ("b 火车", "--new_text: unknown word.*火"),
        ("b odd", "--new_text: the model lacks the phone Q"),
        ("B, d k s b.", "--new_text: it has the same words"),
        ("k " * 600, "parts"),
    ],
    ids=range(4),
)
def test_an_edit_that_cannot_be_made(new_text, message, edit):
    with pytest.raises(UserError, match=message):
        edit(new_text)


def test_a_word_between_stars_is_said_again(edit):
    recorded, edited = edit("b d *k* s b")
    assert heard(edited) == "BDKSB"
    third_tone = slice(int(0.32 * RATE), int(0.38 * RATE))
    assert np.array_equal(edited[: int(0.28 * RATE)], recorded[: int(0.28 * RATE)])
    assert not np.array_equal(edited[third_tone], recorded[third_tone])


def test_a_vocoder_that_is_fitted_to_the_model_speaks_its_edits(tones, edit, tmp_path):
    small = {"base_channels": 8, "crop_seconds": 0.1, "max_steps": 2, "global_batch_size": 2, "eval_ratio": 0}
    fitted = run(
        VOCODER,
        tmp_path / "run",
        model=tones.path / "final",
        train_data=write_clips(tmp_path / "clips")[0].parent,
        **small,
    )
    final = fitted.path / "final"
    assert (final / "model.safetensors").read_bytes() == (tones.path / "final/model.safetensors").read_bytes()
    _, plain = edit("b k k s b")
    _, vocoded = edit("b k k s b", model=str(final))
    assert vocoded.shape == plain.shape and not np.array_equal(vocoded, plain)
    assert np.array_equal(edit("b k k s b", model=str(final), vocoder="griffin_lim")[1], plain)
    further = run(ERNIE_SAT, tmp_path / "further", model=final, train_data=tones.path.parent, max_steps=0)
    assert (further.path / "final/hift.pt").read_bytes() == (final / "hift.pt").read_bytes()


def test_tensorboard_has_the_three_mels(tones):
    images = EventAccumulator(str(tones.path / "tensorboard")).Reload().Images("eval/target_masked_rebuilt")
    assert [(image.step, image.height) for image in images] == [(0, 3 * 164), (120, 3 * 164)]


@pytest.mark.fast
def test_the_sample_trains_and_is_edited_from_a_transcript(tmp_path):
    trained = run(ERNIE_SAT, tmp_path, config="ernie_sat/small", max_steps=2, global_batch_tokens=400)
    assert trained.report["train"]["rows_kept"] + trained.report["eval"]["rows_kept"] == 144
    texts = {"text": "The red train leaves from track one.", "new_text": "The blue train leaves from track one."}
    files = {
        "input": SAMPLE.parent / "wavs/000.ogg",
        "output": tmp_path / "new.wav",
        "mel_output": tmp_path / "new.png",
    }
    assert "B L UW" in run(EDIT, model=tmp_path / "final", **texts, **files).console
    assert "exists" in run(EDIT, model=tmp_path / "final", expect=2, **texts, **files).console
    texts = {"text": "The redd train leaves from track 1.", "new_text": "The trayn leaves from track 21."}
    said = run(EDIT, model=tmp_path / "final", overwrite=True, **texts, **files).console
    assert "T R EY N" in said and "T W EH N T IY" in said
    texts["text"] = "The 火车 leaves."
    assert (
        "--text: unknown word"
        in run(EDIT, model=tmp_path / "final", overwrite=True, expect=2, **texts, **files).console
    )


@pytest.fixture(scope="module")
def from_upstream(tmp_path_factory):
    """One utterance has a single phone, so nothing in it is ever masked. Two a step leave it alone on its rank."""
    folder = tmp_path_factory.mktemp("aligned")
    for index in range(3):
        write_aligned(folder, f"clip{index}", hertz=300 * (index + 1))
    write_aligned(folder, "single", phones=[("B", 1.2)])
    steps = {"global_batch_size": 2, "max_steps": 6, "logging_steps": 1, "learning_rate": 1e-3, "report_to": "none"}
    data = {"train_data": folder, "eval_data": folder, "train_on_eval_data": True}
    return {"model": GOLDEN / "mlm_dual/snapshot_iter_8.pdz", **data, **steps}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_zero3_survives_a_kill_and_an_unmasked_rank(precision, from_upstream, zero3_without_reuse, tmp_path):
    layout = {"ranks": 2, "deepspeed": zero3_without_reuse, "precision": precision}
    result = assert_survives_a_kill(ERNIE_SAT, tmp_path, **layout, **from_upstream)
    assert_layout(result, 2, 3, precision)
    for step, loss in result.series("loss").items():
        assert loss == pytest.approx(result.series("mlm_loss")[step] + result.series("text_mlm_loss")[step])
    assert result.series("eval_loss")[6] < result.series("eval_loss")[0]
    assert result.weights["postnet.postnet.0.1.running_var"].dtype == torch.float32

    # Evaluation has fixed masks and is weighted by them, so one process finds the same in `final/`.
    again = run(ERNIE_SAT, tmp_path / "again", **{**from_upstream, "model": result.path / "final"}, eval_only=True)
    for name in ("eval_mlm_loss", "eval_text_mlm_loss"):
        assert again.series(name)[0] == pytest.approx(result.series(name)[6], rel=1e-4 if precision == "fp32" else 0.05)
    assert "ʃ" in (result.path / "final/phone_id_map.txt").read_text(encoding="utf-8")


def test_the_text_head_can_be_added_and_the_schedule_is_stepped(from_upstream, tmp_path):
    options = {**from_upstream, "model": GOLDEN / "mlm", "text_masking": True, "warmup_steps": 2}
    result = run(ERNIE_SAT, tmp_path, lr_scheduler_type="noam", **options)
    assert list(result.series("learning_rate").values())[:3] == pytest.approx([5e-4, 1e-3, 1e-3 * (2 / 3) ** 0.5])
    assert "text_sfc.weight" in result.weights and result.series("text_mlm_loss")[1] > 0
