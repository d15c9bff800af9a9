"""ERNIE-SAT, GraphDoc and LineNet on a card. These are too long for `make test`: run `make test-cuda`."""

from functools import partial

import pytest
import torch

from modeling.devices import on_device
from modeling.image_backbone import BackboneConfig
from tests.launching import ERNIE_SAT, GRAPHDOC, LINENET, assert_same_run
from tests.model_batches import ernie_sat, graphdoc, linenet, scripts_loss, train_step
from tests.on_card import run_on_card

pytestmark = [pytest.mark.slow, pytest.mark.cuda]
CASES = {
    "ernie_sat": ernie_sat,
    "graphdoc": partial(graphdoc, "swin_t"),
    "linenet": partial(linenet, BackboneConfig("resnet_tiny", 8, 2, pretrained=True)),
}
SCRIPTS = {
    "ernie_sat": (ERNIE_SAT, {"text_masking": True}),
    "graphdoc": (GRAPHDOC, {"task": "pretrain", "backbone": "swin_t", "image_size": 256, "mvm_weight": 1}),
    "linenet": (LINENET, {"backbone_stages": 2}),
}


def run(name, folder, **options):
    script, settings = SCRIPTS[name]
    steps = {"max_steps": 6, "logging_steps": 1, "precision": "bf16", "report_to": "none"}
    return run_on_card(script, folder, **steps, **settings, **options)


@pytest.mark.in_card_process
@pytest.mark.parametrize("name", CASES)
def test_a_step_in_bf16_follows_the_cpu_and_never_waits(name):
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in a run
    torch.manual_seed(0)
    case = CASES[name]()
    model, batch = case.build_model(), case.batch([9, 30, 4, 17])
    expected = {term: value.item() for term, value in scripts_loss(model, batch).items() if "loss" in term}
    model, batch = model.cuda(), on_device(batch, torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            sums = train_step(model, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {term: sums[term].item() for term in expected} == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("name", SCRIPTS)
def test_compiled_blocks_follow_the_eager_ones_and_resume_exactly(name, tmp_path):
    eager = run(name, tmp_path / "eager", torch_compile=False)
    options = {"torch_compile": True, "deterministic": True}
    compiled = run(name, tmp_path / "compiled", **options)
    assert "compiled_blocks" in compiled.status["fast_paths"]
    assert compiled.series("loss") == pytest.approx(eager.series("loss"), rel=0.05)
    run(name, tmp_path / "resumed", stop_at_step=3, **options)
    assert_same_run(run(name, tmp_path / "resumed", **options), compiled)
