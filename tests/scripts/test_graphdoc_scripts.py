"""Pre-training, fine-tuning and labelling, end to end."""

import json
import shutil
from functools import partial

import pytest
import torch
from PIL import Image

from data_prep.graphdoc.sample import write_forms
from modeling.graphdoc.config import TERMS
from modeling.graphdoc.layers import GraphLayer
from tests.launching import GRAPHDOC, LABEL, assert_layout, assert_same_run, run
from tests.page_files import write_pdf
from tests.promises import assert_survives_a_kill
from tests.tiny_llms import save_model

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "neighbours": 4}
PIXELS = {"backbone": "resnet_tiny", "image_size": 32, "fpn_channels": 8}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    write_forms(folder := tmp_path_factory.mktemp("forms"), 4)
    return folder


@pytest.fixture(scope="module")
def pretraining(forms):
    """So few regions are masked that most micro-batches have none."""
    steps = {"global_batch_size": 3, "max_steps": 5, "logging_steps": 1, "report_to": "none", "adam_epsilon": 1e-4}
    terms = {f"{term}_weight": 0.5 for term in TERMS} | {"mlm_probability": 0.04, "layout_jitter": 0.1}
    data = {"train_data": forms, "eval_data": forms, "train_on_eval_data": True}
    return {"task": "pretrain", **data, **SHAPE, **PIXELS, **steps, **terms}


@pytest.fixture(scope="module")
def pretrained(pretraining, tmp_path_factory):
    return run(GRAPHDOC, tmp_path_factory.mktemp("pretrained"), **pretraining)


def test_zero3_equals_one_process_and_survives_a_kill(pretraining, pretrained, zero3_without_reuse, tmp_path):
    layout = {"ranks": 2, "deepspeed": zero3_without_reuse, "gradient_checkpointing": True}
    result = assert_survives_a_kill(GRAPHDOC, tmp_path, **layout, **pretraining)
    assert_layout(result, 2, 3)
    assert_same_run(result, pretrained, 1e-4)
    assert 0 in result.series("mlm_loss").values() and max(result.series("mlm_loss").values()) > 0
    for step, loss in result.series("loss").items():
        assert loss == pytest.approx(sum(result.series(f"{term}_loss")[step] for term in TERMS))
    assert result.series("peak_memory_mb")[5] > 0 and result.series("learning_rate")[5] > 0


def test_bf16_under_zero3_follows_fp32(pretraining, pretrained, tmp_path):
    result = run(GRAPHDOC, tmp_path, ranks=2, deepspeed="zero3", precision="bf16", **pretraining)
    assert_layout(result, 2, 3, "bf16")
    assert result.series("eval_loss") == pytest.approx(pretrained.series("eval_loss"), rel=0.05)


def test_hidden_image_features_are_learned_while_the_backbone_trains(tmp_path):
    """To answer 0 scores about 0.38, so a lower loss means that regions are told apart."""
    terms = {"task": "pretrain", "mvm_weight": 1, "mvm_probability": 0.2}
    result = run(GRAPHDOC, tmp_path, backbone="resnet_tiny", image_size=64, max_steps=40, report_to="none", **terms)
    losses = result.series("eval_mvm_loss")
    assert losses[40] < 0.3 < 0.45 < losses[0]


def spoil_a_layer(_rank):
    forward = GraphLayer.forward
    GraphLayer.forward = lambda *inputs: forward(*inputs) * (torch.nan if inputs[0].training else 1)


def test_a_nan_is_traced_to_its_module(pretraining, tmp_path):
    result = run(GRAPHDOC, tmp_path, before=spoil_a_layer, max_nonfinite_steps=1, expect=1, **pretraining)
    assert "encoder.layers.0" in result.status["message"]


def test_fine_tuning_starts_from_the_pretrained_encoder_on_any_layout(pretrained, forms, tmp_path):
    data = {"train_data": forms, "eval_data": forms, "train_on_eval_data": True}
    tune = partial(run, GRAPHDOC, model=pretrained.path / "final", **data, report_to="none")
    untrained = tune(tmp_path / "0", max_steps=0).weights
    assert {name for name in untrained if not name.startswith("encoder.")} == {"heads.label.weight", "heads.label.bias"}
    assert all(torch.equal(untrained[name], value) for name, value in pretrained.weights.items() if name in untrained)
    steps = {"max_steps": 4, "global_batch_size": 5, "adam_epsilon": 1e-4, "sentence_dropout": 0.2}
    spread = tune(tmp_path / "2", ranks=2, gradient_accumulation_steps=2, **steps)
    assert_layout(spread, 2, None)
    assert_same_run(spread, tune(tmp_path / "1", **steps), 1e-4)
    assert "Fine-tune" in run(LABEL, model=pretrained.path / "final", input=forms, expect=2).console


def test_regions_are_labelled_with_a_copy_of_the_encoder(forms, tmp_path):
    encoder = save_model(tmp_path / "encoder", "llama")
    steps = {"max_steps": 60, "global_batch_size": 4, "learning_rate": 5e-3, "sentence_encoder": ["ngrams", encoder]}
    trained = run(GRAPHDOC, tmp_path / "run", **SHAPE, **steps)
    assert trained.series("eval_f1")[60] > 0.9 and trained.series("eval_f1_answer")[60] > 0.9
    shutil.rmtree(encoder)
    files = {"model": trained.path / "final", "input": forms / "repair order", "output": tmp_path / "out"}
    run(LABEL, **files)
    found, truth = (json.loads((files[name] / "000.json").read_text()) for name in ("output", "input"))
    assert [(region["label"], region["box"]) for region in found["regions"]] == [
        (region["label"], region["box"]) for region in truth["form"]
    ]
    assert [word["tag"] for word in found["regions"][0]["words"]] == ["B-HEADER", "I-HEADER"]
    assert {word["tag"] for word in found["regions"][-1]["words"]} == {"O"} and 0.25 < found["regions"][0]["score"] <= 1
    red, green, blue = Image.open(tmp_path / "out/000_overlay.png").getpixel(truth["form"][0]["box"][:2])
    assert len({red, green, blue}) > 1
    assert "exists" in run(LABEL, **files, expect=2).console

    write_pdf(tmp_path / "two.pdf", [[("Date:", 10, 80), ("4/5/1990", 120, 80)], [("Waybill", 30, 20)]])
    run(LABEL, model=files["model"], input=tmp_path / "two.pdf", output=tmp_path / "pdf")
    pages = [json.loads((tmp_path / f"pdf/two_page{number}.json").read_text()) for number in (1, 2)]
    texts = [[region["text"] for region in page["regions"]] for page in pages]
    assert texts == [["Date:", "4/5/1990"], ["Waybill"]] and [page["page"] for page in pages] == [1, 2]
    # The folder of results is training data in its turn, although the PDF lies elsewhere.
    again = run(
        GRAPHDOC, tmp_path / "again", task="pretrain", train_data=tmp_path / "pdf", eval_ratio=0, prepare_only=True
    )
    preview = [json.loads(line) for line in (again.path / "preview.jsonl").read_text().splitlines()]
    assert [row["text"].splitlines() for row in preview] == texts and (again.path / preview[1]["image"]).is_file()


@pytest.mark.fast
def test_pages_are_classified(forms, tmp_path):
    trained = run(GRAPHDOC, tmp_path / "run", task="classify", max_steps=80, learning_rate=3e-3, **SHAPE)
    assert trained.series("eval_accuracy")[80] > 0.9
    run(LABEL, model=trained.path / "final", input=forms / "ticket/001.png", output=tmp_path / "page.json")
    assert json.loads((tmp_path / "page.json").read_text())["label"] == "ticket"
