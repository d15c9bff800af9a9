"""Training and detection, end to end."""

import json

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_prep.linenet.sample import write_scenes
from modeling.linenet.boxes import BOX_TERMS
from modeling.linenet.metrics import average_precisions, match_segments
from tests.launching import DETECT, LINENET, assert_layout, assert_same_run, run
from tests.promises import assert_survives_a_kill

pytestmark = pytest.mark.slow

TERMS = ("jmap_loss", "lmap_loss", "joff_loss", "lpos_loss", "lneg_loss")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """One of the images has no segment. Two a step leave it alone on its rank."""
    write_scenes(folder := tmp_path_factory.mktemp("scenes"), 5, seed=1)
    records = json.loads((folder / "scenes.json").read_text())
    (folder / "scenes.json").write_text(json.dumps([{**records[0], "lines": []}, *records[1:]]))
    shape = {"image_width": 70, "image_height": 45, "backbone_stages": 2, "fpn_channels": 8, "dim_loi": 4, "dim_fc": 16}
    steps = {"global_batch_size": 2, "max_steps": 6, "logging_steps": 1, "adam_epsilon": 1e-4, "report_to": "none"}
    published = {"optim": "adam", "amsgrad": True, "lr_scheduler_type": "step", "lr_decay_epochs": 1, "warmup_steps": 0}
    data = {"train_data": folder, "eval_data": folder, "train_on_eval_data": True}
    return {**data, "zoom": 0.2, "n_dyn_othr": 20, **shape, **steps, **published}


def test_zero3_equals_one_process_and_survives_a_kill(settings, zero3_without_reuse, tmp_path):
    layout = {"ranks": 2, "deepspeed": zero3_without_reuse, "gradient_checkpointing": True}
    result = assert_survives_a_kill(LINENET, tmp_path, **layout, **settings)
    assert_layout(result, 2, 3)
    assert_same_run(result, run(LINENET, tmp_path / "alone", **settings), 1e-4)
    assert [*result.series("learning_rate").values()] == pytest.approx([1e-3] * 3 + [1e-4] * 3)
    assert result.series("eval_junction_map")[6] > 0


@pytest.mark.fast
def test_the_box_branch_in_bf16_under_zero3(settings, zero3_without_reuse, tmp_path):
    layout = {"ranks": 2, "deepspeed": zero3_without_reuse, "precision": "bf16", "box_branch": True}
    result = run(LINENET, tmp_path / "run", **layout, **{**settings, "max_steps": 3})
    assert_layout(result, 2, 3, "bf16")
    for step, loss in result.series("loss").items():
        assert loss == pytest.approx(sum(result.series(term)[step] for term in (*TERMS, *BOX_TERMS)))
    assert all(result.series(f"eval_{term}")[3] > 0 for term in BOX_TERMS)
    data = {"model": result.path / "final", "eval_data": settings["eval_data"], "eval_only": True}
    again = run(LINENET, tmp_path / "again", box_branch=False, **data)
    assert again.series("eval_jmap_loss")[0] == pytest.approx(result.series("eval_jmap_loss")[3], rel=0.05)
    assert "shapes a new model" in run(LINENET, tmp_path / "other", dim_fc=17, expect=2, **data).console


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(
        LINENET, tmp_path_factory.mktemp("trained"), max_steps=160, backbone_stages=2, image_width=128, image_height=96
    )


def test_the_sample_is_learned_and_drawn(trained):
    assert trained.series("eval_sap10")[160] > 15  # the worst of ten seeds has 28, and shuffled gradients give 0
    pictures = EventAccumulator(str(trained.path / "tensorboard")).Reload().Images("eval/truth_and_prediction/0")
    assert [(picture.step, picture.width) for picture in pictures] == [(0, 256), (160, 256)]


def test_detection_is_in_original_pixels_and_scores_as_evaluation_does(trained, tmp_path):
    write_scenes(tmp_path, 3, seed=2)
    evaluated = run(
        LINENET, tmp_path / "eval", model=trained.path / "final", eval_data=tmp_path, eval_only=True, ranks=2
    )
    Image.new("RGB", (31, 500), "white").save(tmp_path / "images/blank.png")
    (tmp_path / "images/broken.png").write_text("not a picture")
    files = {"model": trained.path / "final", "input": tmp_path / "images", "output": tmp_path / "found"}
    assert "broken.png" in run(DETECT, threshold=0, expect=2, **files).console

    matches = []
    for record in json.loads((tmp_path / "scenes.json").read_text()):
        found = json.loads((tmp_path / "found" / record["filename"]).with_suffix(".json").read_text())
        assert np.array(found["junctions"])[found["connectivity"]].reshape(-1, 4).tolist() == found["segments"]
        segments, truth = (np.reshape(own, (-1, 2, 2)) / (256, 192) for own in (found["segments"], record["lines"]))
        matches.append(match_segments(segments, np.array(found["scores"]), truth))
    assert average_precisions(matches)[1] == pytest.approx(evaluated.series("eval_sap10")[0], abs=0.01)
    blank = json.loads((tmp_path / "found/blank.json").read_text())
    assert blank["segments"] == blank["junctions"] == blank["connectivity"] == []
    assert Image.open(tmp_path / "found/blank_overlay.png").size == (31, 500)
