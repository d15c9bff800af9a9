"""`trainyard.load` and the ONNX graphs give what the scripts give."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from PIL import Image

import trainyard
from data_prep.graphdoc.sample import write_forms
from data_prep.linenet.sample import write_scenes
from exporting.onnx.images import resized
from tests.launching import DETECT, GRAPHDOC, LINENET, ROOT, SYNTHESIZE, run
from tests.promises import export
from tests.speech_files import tone, whole_official_folder

pytestmark = pytest.mark.slow

QUICK = {"global_batch_size": 2, "report_to": "none", "eval_ratio": 0}


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("scenes"), 2, seed=1)
    shape = {
        "image_width": 140,
        "image_height": 90,
        "backbone_stages": 2,
        "fpn_channels": 8,
        "dim_loi": 4,
        "dim_fc": 16,
    }
    trained = run(
        LINENET,
        tmp_path_factory.mktemp("run"),
        train_data=folder,
        max_steps=3,
        verified_pairs=60,
        eval_junc_thres=0.001,
        **shape,
        **QUICK,
    )
    return trained.path / "checkpoint-3", Image.open(min(folder.glob("images/*"))).convert("RGB")


@pytest.mark.parametrize(
    ("before", "after", "slack"), [((37, 50), (16, 61), 0), ((200, 9), (70, 9), 0), ((5, 300), (64, 41), 1)]
)
def test_resizing_in_a_graph_is_pillows(before, after, slack):
    pixels = np.random.default_rng(0).integers(0, 256, (before[1], before[0], 3), dtype=np.uint8)
    expected = Image.fromarray(pixels).resize(after, Image.Resampling.BILINEAR)
    assert np.abs(resized(torch.from_numpy(pixels), *after).int().numpy() - np.array(expected)).max() <= slack


def test_lines_from_the_script_the_api_and_onnx(lines, tmp_path):
    checkpoint, scene = lines
    graph = export(checkpoint, output=tmp_path / "onnx", format="onnx") / "model.onnx"
    assert str(ROOT).encode() not in graph.read_bytes()
    session = onnxruntime.InferenceSession(graph)
    detector = trainyard.load(checkpoint, trainyard.LineDetector)
    for size in ((320, 200), (60, 90)):
        image = scene.resize(size)
        image.save(tmp_path / "image.png")
        run(
            DETECT,
            model=checkpoint,
            input=tmp_path / "image.png",
            output=tmp_path / "a.json",
            threshold=0,
            overwrite=True,
        )
        expected = json.loads((tmp_path / "a.json").read_text())
        assert len(expected["segments"]) > 10
        for given in (tmp_path / "image.png", image, np.array(image), np.array(image) / 255, image.convert("RGBA")):
            assert detector(given, threshold=0)["segments"] == expected["segments"]
        segments, scores = session.run(None, {"image": np.array(image)})
        assert scores == pytest.approx(expected["scores"], rel=1e-3)
        # Segments of nearly equal scores may swap places.
        distances = np.abs(segments[:, None] - expected["segments"]).max(2)
        assert distances.min(0).max() < 0.02
    assert session.run(None, {"image": np.zeros((50, 50, 3), np.uint8)})[0].shape == (0, 4)


@pytest.mark.parametrize(("task", "backbone"), [("link", "resnet_tiny"), ("classify", "none")])
def test_onnx_labels_pages_of_any_size(task, backbone, tmp_path):
    write_forms(tmp_path / "forms", 1)
    shape = {"hidden_size": 24, "num_hidden_layers": 1, "neighbours": 4, "image_size": 32, "fpn_channels": 8}
    steps = {"max_steps": 60 if task == "link" else 2, "learning_rate": 5e-3}
    trained = run(
        GRAPHDOC,
        tmp_path / "run",
        task=task,
        train_data=tmp_path / "forms",
        backbone=backbone,
        **shape,
        **steps,
        **QUICK,
    )
    export(trained.path / "final", output=tmp_path / "onnx", format="onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    labeller = trainyard.load(tmp_path / "onnx", trainyard.DocumentLabeller)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    form = json.loads((tmp_path / "forms/ticket/000.json").read_text())["form"]
    for scale, count in ((1, len(form)), (2, 3), (1, 1)):
        image = Image.open(tmp_path / "forms/ticket/000.png").convert("RGB").resize((480 * scale, 640 * scale))
        regions = [{"text": region["text"], "box": np.multiply(region["box"], scale)} for region in form[:count]]
        expected = labeller(image, regions)
        boxes = np.float32([region["box"] for region in regions])
        sentences = labeller.sentence_vectors([region["text"] for region in regions])
        probabilities, *links = session.run(None, {"image": np.array(image), "boxes": boxes, "sentences": sentences})
        if task == "classify":
            assert dict(zip(classes, probabilities, strict=True)) == pytest.approx(expected["scores"], abs=1e-4)
            continue
        assert [classes[index] for index in probabilities.argmax(1)] == [each["label"] for each in expected["regions"]]
        assert probabilities.max(1) == pytest.approx([each["score"] for each in expected["regions"]], abs=1e-4)
        keys, scores = links
        pairs = {(keys[value, column], value): scores[value, column] for value, column in np.argwhere(scores > 0.5)}
        expected_pairs = {(each["key_id"], each["value_id"]): each["score"] for each in expected["pairs"]}
        assert pairs == pytest.approx(expected_pairs, abs=1e-4)
        assert pairs or count < len(form)


def test_speech_from_the_script_and_the_api(tmp_path):
    model = whole_official_folder(tmp_path / "model", 2)
    recording = np.float32(tone(300))
    soundfile.write(tmp_path / "me.wav", recording, 16000, "FLOAT")
    run(
        SYNTHESIZE,
        model=model,
        text="Hi.",
        prompt_audio=tmp_path / "me.wav",
        prompt_text="Me.",
        output=tmp_path / "a.wav",
    )
    synthesizer = trainyard.load(model, trainyard.SpeechSynthesizer)
    speech = synthesizer("Hi.", prompt_audio=(recording, 16000), prompt_text="Me.")
    assert speech.speech_tokens == json.loads((tmp_path / "a.json").read_text())["speech_tokens"]
    assert speech.samples == pytest.approx(soundfile.read(tmp_path / "a.wav")[0], abs=1e-4)
    streamed = list(synthesizer.stream("Hi.", prompt_audio=tmp_path / "me.wav", prompt_text="Me."))
    assert sum(len(piece.samples) for piece in streamed) == len(speech.samples)
    for audio, message in [(recording, "tuple"), ((recording[None], 16000), "channels"), ("no.wav", "no.wav")]:
        with pytest.raises(trainyard.UserError, match=message):
            synthesizer("Hi.", prompt_audio=audio)


def test_mistakes_are_named(lines, tmp_path):
    checkpoint, scene = lines
    with pytest.raises(trainyard.UserError, match="is a LineDetector, not a TextGenerator"):
        trainyard.load(checkpoint, trainyard.TextGenerator)
    with pytest.raises(trainyard.UserError, match="Did you mean"):
        trainyard.load(checkpoint.parent)
    detector = trainyard.load(checkpoint)
    for image, message in [(np.array(scene).T, "height, width"), (np.float32(scene), "uint8"), (tmp_path / "no", "no")]:
        with pytest.raises(trainyard.UserError, match=message):
            detector(image)
    scene.save(tmp_path / "two.tif", save_all=True, append_images=[scene])
    with pytest.raises(trainyard.UserError, match="has several pages"):
        detector(tmp_path / "two.tif")


def test_a_type_checker_knows_the_results(tmp_path):
    program = "import trainyard\nlines = trainyard.load('a', trainyard.LineDetector)('b')\nlines['scores'] + 1\n"
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, "--config-file=", "-c", program]
    command += ["--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert '"__add__" of "list"' in output and "Found 1 error" in output
