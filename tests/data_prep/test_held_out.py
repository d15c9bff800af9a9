"""Held-out data stays held out, and no run succeeds on a remnant."""

import json
import shutil

import pytest
from PIL import Image

from data_prep.data_warnings import collecting_warnings
from data_prep.linenet import prepare as linenet
from data_prep.parts import Entry
from data_prep.prepared import PreparedData
from data_prep.rows import LeftOut, SplitReport
from tests.launching import COSYVOICE, ERNIE_SAT, FLOW, GRAPHDOC, GRPO, LINENET, LLM, ROOT, VOCODER, run
from tests.page_files import SIZE, form, prepared, warnings_of, write_page, xfund_document
from training.reports.remnant import check_enough_is_kept
from trainyard.errors import DataError

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/stored"


def splits_of(root, names, given_as="train"):
    entry = Entry(root, given_as, may_evaluate=True)
    with collecting_warnings():
        splits = entry.split_files([root / name for name in names], lambda file: file.suffix != ".wav")
    return [splits.get(root / name) for name in names]


@pytest.mark.parametrize(
    "expected",
    [
        {"train.jsonl": "train", "validation.jsonl": "eval", "test.jsonl": None},
        {"training_data/a.wav": "train", "testing_data/a.wav": None},
        {"train-clean-100/1/a.wav": "train", "dev-clean/2/a.wav": "eval", "test-other/3/a.wav": None},
        {"data/train-00000-of-00001.parquet": "train", "data/test-00000-of-00001.parquet": None},
        {"chats.jsonl": "train", "chats_val.jsonl.gz": "eval", "Chats TEST.csv": None},
        {"zh.train.json": "train", "zh.val.json": "eval"},
        {"TrainSet/a.wav": "train", "TestSet/a.wav": None},
        {"train_wiki.txt": "train", "test_wiki.txt": None},
        {"train_001.wav": "train", "test_001.wav": None},
        {"latest.jsonl": "train", "interval.jsonl": "train", "validated.tsv": "train", "contest/a.wav": "train"},
        {"a.wav": "train", "test.wav": "train", "blood_test.wav": "train", "test_1.wav": "train"},
    ],
    ids=" ".join,
)
def test_names_say_what_a_file_is_for(expected, tmp_path):
    assert splits_of(tmp_path, expected) == list(expected.values())


def test_eval_data_takes_the_validation_part_or_else_the_test_part(tmp_path):
    assert splits_of(tmp_path, ["train.csv", "dev.csv", "test.csv"], "eval") == [None, "eval", None]
    assert splits_of(tmp_path, ["train.csv", "test.csv"], "eval") == [None, "eval"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl", "dev_ops.jsonl"], "may mark it as validation data, or not"),
        (["invoice/a.wav", "blood_test/a.wav"], "may mark it as test data, or not"),
        (["dev.csv", "test.csv"], "name it itself"),
    ],
)
def test_what_is_not_clear_stops_the_run(names, message, tmp_path):
    with pytest.raises(DataError, match=message):
        splits_of(tmp_path, names)


def regions(text):
    return [(text, [10, 10, 90, 30]), ("b", [150, 10, 190, 30])]


def texts_in(split):
    return sorted(texts[0] for texts in split.rows["texts"])


@pytest.fixture
def forms(tmp_path):
    for part in ("training_data", "validation", "testing_data"):
        for number in (1, 2):
            write_page(tmp_path / part, f"page{number}", regions(f"{part} {number}"))
    return tmp_path


def test_each_part_of_a_folder_of_pages_has_its_use(forms):
    (forms / "testing_data/page1.json").write_text("{")
    data = prepared(forms, eval_ratio=0.05)
    assert texts_in(data.train) == ["training_data 1", "training_data 2"]
    assert texts_in(data.eval) == ["validation 1", "validation 2"]
    assert "testing_data" in warnings_of(data)


def test_a_test_folder_trains_when_it_is_named_itself(forms):
    assert texts_in(prepared(forms / "testing_data").train) == ["testing_data 1", "testing_data 2"]


def test_lists_of_pages_name_the_part_of_their_images(tmp_path):
    for name, part in {"a": "train", "b": "val", "c": "test"}.items():
        write_page(tmp_path / "images", name)
        documents = [xfund_document(f"{name}.png", regions(name))]
        (tmp_path / f"zh.{part}.json").write_text(json.dumps({"documents": documents}))
    data = prepared(tmp_path, eval_ratio=0.05)
    assert (texts_in(data.train), texts_in(data.eval)) == (["a"], ["b"])


def test_class_folders_may_lie_inside_the_parts(tmp_path):
    for part in ("train", "val"):
        for kind in ("letter", "train ticket"):
            write_page(tmp_path / part / kind, regions=regions(part + kind))
    data = prepared(tmp_path, "pages", eval_ratio=0.05)
    assert data.report["classes"] == ["letter", "train ticket"] and len(data.eval.rows) == 2


def test_pages_of_eval_data_never_train(forms):
    copy = shutil.copytree(forms / "validation", forms / "training_data/more")
    data = prepared(forms / "training_data", eval_data=[str(forms / "validation")])
    assert texts_in(data.train) == ["training_data 1", "training_data 2"]
    left_out = data.report["train"]["left_out"]
    assert {row["place"] for row in left_out} == {str(copy / "page1.json"), str(copy / "page2.json")}
    assert data.report["train"]["rows_kept"] == len(data.train.lengths) == 2

    with pytest.raises(DataError, match="--train_on_eval_data true"):
        prepared(copy, eval_data=[str(copy)])
    assert len(prepared(copy, eval_data=[str(copy)], train_on_eval_data=True).train.rows) == 2


@pytest.mark.parametrize("seed", range(3))
def test_the_pages_of_one_file_stay_on_one_side(seed, tmp_path):
    for name in "abcd":
        first, *others = [Image.new("L", SIZE, 250) for _ in range(3)]
        first.save(tmp_path / f"{name}.tiff", save_all=True, append_images=others)
        for number in (1, 2, 3):
            (tmp_path / f"{name}_page{number}.json").write_text(json.dumps(form(regions(f"{name}{number}"))))
    held_out = texts_in(prepared(tmp_path, eval_ratio=0.25, seed=seed).eval)
    assert held_out == [held_out[0][0] + number for number in "123"]


@pytest.mark.parametrize("seed", range(3))
def test_the_records_of_one_image_stay_on_one_side(seed, tmp_path):
    for name in "abcd":
        Image.new("RGB", (80, 40), "grey").save(tmp_path / f"{name}.png")
    records = [{"filename": f"{name}.png", "lines": [[1, 1, 70, 5 + end]]} for end, name in enumerate("abcd" * 3)]
    (tmp_path / "lines.json").write_text(json.dumps(records))
    settings = linenet.DataSettings([str(tmp_path)], [], 0.25, seed, image_size=(80, 40), segment_units="pixels")
    names = PreparedData.open(linenet.prepare(settings, None, 1)).eval.rows["id"]
    assert names == [names[0]] * 3


def test_a_page_whose_labels_name_another_image_stays_out(forms):
    labels = forms / "training_data/page1.json"
    labels.write_text(json.dumps({"image": "page2.png", "regions": form(regions("x"))}))
    data = prepared(forms)
    assert texts_in(data.train) == ["training_data 2"]
    assert [row["kind"] for row in data.report["train"]["left_out"]] == ["filtered"]


def report_of(kept, *left_out):
    return SplitReport(list(left_out), kept).as_dict()


def test_only_filtered_rows_count_towards_the_limit():
    too_long = [LeftOut(f"a:{line}", f"it has {line} tokens", malformed=False) for line in range(11)]
    others = [LeftOut("b", "not JSON"), LeftOut.aside("c", "a copy")] * 50
    check_enough_is_kept({"train": report_of(90, *too_long[:10], *others)}, 0.1)
    check_enough_is_kept({"train": report_of(3, too_long[0])}, 0.1)
    with pytest.raises(DataError, match=r"(?s)11 of the 100 rows.*--max_left_out_share 0.11.*a:0.*10 more"):
        check_enough_is_kept({"train": report_of(89, *too_long)}, 0.1)
    check_enough_is_kept({"train": report_of(89, *too_long)}, 0.11)
    with pytest.raises(DataError, match="--eval_data"):
        check_enough_is_kept({"train": report_of(1000), "eval": report_of(9, *too_long)}, 0.1)


def test_a_run_on_a_remnant_stops_until_the_share_is_accepted(forms, tmp_path_factory):
    for number in range(5):
        write_page(forms / "training_data", f"blank{number}", [])
    folder = tmp_path_factory.mktemp("run")
    refused = run(GRAPHDOC, folder, train_data=forms, prepare_only=True, expect=2)
    assert "--max_left_out_share 0.56" in refused.status["message"] and len(refused.report["train"]["left_out"]) == 5
    run(GRAPHDOC, folder, train_data=forms, prepare_only=True, max_left_out_share=0.56)


@pytest.mark.parametrize(
    ("script", "model"),
    [
        (COSYVOICE, "format-1/final"),
        (FLOW, "format-2/voice/final"),
        (VOCODER, "format-2/voice/final"),
        (ERNIE_SAT, "format-1/ernie_sat/final"),
        (GRAPHDOC, "format-1/graphdoc/final"),
        (LINENET, "format-1/linenet/final"),
        (LLM, "format-1/llm/final"),
        (GRPO, "format-1/llm/final"),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_a_model_without_data_is_refused(script, model, tmp_path):
    assert "--model needs --train_data" in run(script, tmp_path, model=STORED / model, expect=2).console


def test_nothing_is_evaluated_on_the_sample_unasked(tmp_path):
    refused = run(LLM, tmp_path, model=STORED / "format-1/llm/final", eval_only=True, expect=2)
    assert "--model needs --eval_data" in refused.console


def test_a_stopped_run_goes_on_with_the_parts_that_it_pooled(tmp_path):
    stored = STORED / "format-2/pooled-pages"
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    paths = {"config": folder / "config.yaml", "train_data": stored / "data"}
    run(GRAPHDOC, folder, stop_at_step=3, **paths)
    resumed = run(GRAPHDOC, folder, **paths)
    expected = json.loads((stored / "expected.json").read_text())
    assert resumed.series("loss")[4] == pytest.approx(expected["loss"], rel=1e-4)
