"""--task link, and the report of an evaluation."""

import json
import shutil

import pytest
from PIL import Image

import trainyard
from data_prep.graphdoc.json_formats import from_json
from data_prep.graphdoc.regions import links_of
from data_prep.graphdoc.sample import write_forms
from data_prep.rows import BadRow
from modeling.graphdoc.assessment import AssessedPage, metrics_of, write_report
from tests.launching import GRAPHDOC, LABEL, assert_layout, assert_same_run, run
from tests.promises import assert_survives_a_kill

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "neighbours": 4}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    write_forms(folder := tmp_path_factory.mktemp("forms"), 5)
    return {"task": "link", "train_data": folder, "eval_ratio": 0.2, "report_to": "none", **SHAPE}


def test_links_are_learned_written_and_drawn(settings, tmp_path):
    trained = run(GRAPHDOC, tmp_path / "run", max_steps=120, global_batch_size=4, learning_rate=5e-3, **settings)
    scores = trained.series("eval_link_f1")
    assert "is not used" not in trained.console
    assert scores[0] == 0 and scores[120] > 0.8
    assert sum(json.loads((trained.path / "evaluation.json").read_text())["confusion_matrix"]["header"].values()) > 0

    page = settings["train_data"] / "ticket/000.png"
    run(LABEL, model=trained.path / "checkpoint-120", input=page, output=tmp_path / "page.json")
    result = json.loads((tmp_path / "page.json").read_text())
    form = json.loads(page.with_suffix(".json").read_text())["form"]
    true_pairs = [(key["text"], value["text"]) for key, value in zip(form[1:-1:2], form[2::2], strict=True)]
    assert [(pair["key"], pair["value"]) for pair in result["pairs"]] == true_pairs
    assert links_of(from_json(result).regions) == links_of(from_json(form).regions)
    assert (255, 0, 255) in {colour for _, colour in Image.open(tmp_path / "page_overlay.png").getcolors(10**6)}
    assert trainyard.load(trained.path / "final")(Image.open(page), form)["pairs"] == result["pairs"]


def test_zero3_equals_one_process_and_survives_a_kill(settings, zero3_without_reuse, tmp_path):
    settings = {**settings, "max_steps": 5, "global_batch_size": 3, "logging_steps": 1, "adam_epsilon": 1e-4}
    spread = assert_survives_a_kill(GRAPHDOC, tmp_path, ranks=2, deepspeed=zero3_without_reuse, **settings)
    assert_layout(spread, 2, 3)
    assert_same_run(spread, run(GRAPHDOC, tmp_path / "alone", **settings), 1e-4)


def test_forms_without_links_are_refused(settings, tmp_path):
    forms = shutil.copytree(settings["train_data"], tmp_path / "forms")
    for path in forms.rglob("*.json"):
        path.write_text(path.read_text().replace('"linking"', '"other"'))
    assert "has no link" in run(GRAPHDOC, tmp_path / "run", expect=2, **{**settings, "train_data": forms}).console


def linked(*regions):
    return links_of(from_json([{"text": "a", "box": [0, 0, 5, 5], **region} for region in regions]).regions)


def test_links_are_read_by_id_and_count_once():
    assert linked({"id": 7, "linking": [[3, 7]]}, {"ID": "3", "Linking": [[3, 7], ["3", 3]]}) == [(1, 0)]
    for regions, message in [
        ([{"id": 0, "linking": [[0, 9]]}], "which no region has"),
        ([{"id": 0}, {"id": 0}], "of an earlier region"),
        ([{"id": 0, "linking": [0, 1]}], "list of pairs"),
    ]:
        with pytest.raises(BadRow, match=message):
            linked(*regions)


def test_the_metrics_and_the_report(tmp_path):
    classes = [("question", "question"), ("answer", "question"), ("answer", "answer")]
    pages = [AssessedPage("p", ["To", "Oslo", "Rome"], classes, [(0, 1), (0, 2)], [(0, 2), (1, 2), (2, 0)])]
    metrics = metrics_of(pages, "link")
    assert (metrics["precision_question"], metrics["recall_question"], metrics["recall_answer"]) == (0.5, 1, 0.5)
    assert (metrics["link_precision"], metrics["link_recall"], metrics["link_f1"]) == (1 / 3, 0.5, 0.4)
    write_report(tmp_path / "evaluation.json", pages, "link")
    report = json.loads((tmp_path / "evaluation.json").read_text())
    assert report["confusion_matrix"]["answer"] == {"answer": 1, "question": 1}
    assert report["errors"][0] == {"page": "p", "region": 2, "text": "Oslo", "true": "answer", "predicted": "question"}
    assert [error["link"] for error in report["errors"][1:]] == ["missed", "wrong", "wrong"]
