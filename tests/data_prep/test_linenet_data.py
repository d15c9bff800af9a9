"""Images with segments, in each format and as people save them."""

import base64
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from data_prep.linenet.collator import Augmentation, opened
from data_prep.linenet.formats import from_record
from data_prep.linenet.prepare import DataSettings, prepare
from data_prep.linenet.preview import show_image
from data_prep.pictures import images
from data_prep.prepared import PreparedData
from data_prep.rows import BadRow
from modeling.image_backbone import BackboneConfig
from modeling.linenet.config import LineNetConfig
from scripts.train_linenet import Options
from training.command_line import parse
from trainyard.errors import DataError, UserError

CONFIG = LineNetConfig(BackboneConfig("resnet_tiny", 8), 80, 40)
POINTS, LINES = [[10, 5], [70, 5], [70, 30]], [[10, 5, 70, 5], [70, 5, 70, 30]]
ON_GRID = [[[y * 128 / 40, x * 128 / 80, 0] for x, y in np.reshape(line, (2, 2)).tolist()] for line in LINES]
RECORD = {"filename": "a b.png", "width": 80, "height": 40}
LABELME = {"imagePath": "..\\photos\\a b.jpg", "imageWidth": 80, "imageHeight": 40}
FORMATS = {
    "wireframe": ("images/a b.jpg", "train.json", [{**RECORD, "lines": LINES}]),
    "hawp": ("images/A B.JPG", "Train.json", [{**RECORD, "junctions": POINTS, "edges_positive": [[0, 1], [1, 2]]}]),
    "no size": ("a b.png", "labels.jsonl", {"FileName": "/elsewhere/a b.png", "Lines": LINES}),
    "linenet": (
        "images/train/a b.jpeg",
        "labels/train/a b.json",
        {"wires": [{"line_pos_coords": {"content": ON_GRID}}]},
    ),
    "lcnn": ("data1/a b_0.png", "data1/a b_0_label.npz", None),
    "labelme": (
        "photos/a b.jpg",
        "notes/x.json",
        {**LABELME, "shapes": [{"shape_type": "linestrip", "points": POINTS}]},
    ),
}


def write(folder, image, label, content):
    for name in (image, label):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (80, 40), "grey").save(folder / image)
    if label.endswith(".npz"):
        np.savez_compressed(folder / label, lpos=np.array(ON_GRID), jmap=np.zeros((1, 128, 128)))
    else:
        text = content if isinstance(content, str) else json.dumps(content, indent=None if label.endswith("l") else 1)
        (folder / label).write_text(text, "utf-8-sig", newline="\r\n")


def prepared(folder, **sources):
    return PreparedData.open(prepare(DataSettings([str(folder)], image_size=(80, 40), **sources), None, 1))


def lines_of(row):
    return (opened(row, CONFIG)[1] * (80, 40)).reshape(-1, 4).round(6).tolist()


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_segments(kind, tmp_path):
    write(tmp_path, *FORMATS[kind])
    data = prepared(tmp_path, eval_ratio=0)
    assert [*map(lines_of, data.train.rows)] == [LINES] and data.report["train"]["left_out"] == []


def test_a_root_keeps_its_own_split_and_flipped_copies_are_not_read(tmp_path):
    for name in ("train/a_0", "train/a_1", "valid/b_0"):
        write(tmp_path, f"{name}.png", f"{name}_label.npz", None)
    Image.new("RGB", (80, 40), "white").save(tmp_path / "valid/b_0.png")
    data = prepared(tmp_path)
    assert (list(data.train.rows["id"]), list(data.eval.rows["id"])) == (["a_0"], ["b_0"])
    assert ["flipped copy" in row["reason"] for row in data.report["train"]["left_out"]] == [True]


def test_labelme_shapes_with_an_embedded_image(tmp_path):
    kinds = {"polygon": POINTS, "rectangle": POINTS[::2], "line": POINTS[:2], "circle": POINTS[:2]}
    content = {
        "shapes": [{"shape_type": kind, "points": points} for kind, points in kinds.items()],
        "imageData": base64.b64encode(images.encode(Image.new("L", (80, 40)))).decode(),
    }
    write(tmp_path, "unlabelled.png", "a.json", {**LABELME, **content})
    data = prepared(tmp_path, eval_ratio=0)
    closing, rest_of_the_rectangle = [70, 30, 10, 5], [[70, 30, 10, 30], [10, 30, 10, 5]]
    assert lines_of(data.train.rows[0]) == [*LINES, closing, *LINES, *rest_of_the_rectangle, LINES[0]]
    assert "circle" in data.report["train"]["notes"][0]["note"]
    assert data.report["train"]["left_out"][0]["place"].endswith("unlabelled.png")


def test_odd_images_are_kept_with_a_note(tmp_path):
    odd = [[], LINES[:1], [[-10, 5, 90, 5], [3, 3, 3, 3], [100, 0, 120, 9]]]
    write(tmp_path, "a b.png", "all.json", [{**RECORD, "lines": lines} for lines in odd])
    data = prepared(tmp_path, eval_ratio=0)
    assert [*map(lines_of, data.train.rows)] == [[], LINES[:1], [[-10, 5, 90, 5]]]
    assert [note["note"][:16] for note in data.report["train"]["notes"]] == ["2 segment(s) hav", "1 segment(s) end"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"filename": "gone.png"}, "no image gone.png"),
        ({"filename": "scene7/a b.png"}, r"no image scene7/a b\.png\. .* lies in another folder"),
        ({"lines": [[1, 2, 3]]}, r"must be \[x1, y1, x2, y2\]"),
        ({"lines": [[1, 2, 3, None]]}, "finite"),
        ({"lines": [[0.1, 0.2, 0.3, 0.4]]}, "not shares"),
        ({"lines": [[100, 200, 300, 400]] * 4}, "another size"),
        ({"lines": LINES * 2501}, "over the limit"),
        ({"width": 40}, "for a picture of 40x40"),
        ({"junctions": POINTS, "edges_positive": [[0, -1]]}, "junction -1"),
    ],
)
def test_a_bad_record_is_named_by_its_line_or_skipped(changes, message, tmp_path):
    good = {**RECORD, "lines": LINES}
    write(tmp_path, "a b.png", "all.json", f"[{json.dumps(good)},\n{json.dumps(good | changes)}]")
    with pytest.raises(DataError, match=rf"all\.json:2: .*{message}"):
        prepared(tmp_path)
    assert len(prepared(tmp_path, skip_bad_rows=True, eval_ratio=0).train.rows) == 1


def warnings_of(data):
    return json.dumps(data.report["warnings"])


def test_a_path_from_another_machine_finds_its_own_folder(tmp_path):
    records = [{"filename": f"D:\\photos\\{scene}\\a.png", "lines": LINES} for scene in ("one", "two")]
    write(tmp_path, "images/a.png", "all.json", records)
    with pytest.raises(DataError, match=r"2 malformed(.|\n)*both D:.*one.* and D:.*two"):
        prepared(tmp_path)
    for scene, colour in (("one", "red"), ("two", "blue")):
        (tmp_path / "images" / scene).mkdir()
        Image.new("RGB", (80, 40), colour).save(tmp_path / "images" / scene / "a.png")
    rows = prepared(tmp_path, eval_ratio=0).train.rows
    assert [images.decode(row["image"]).getpixel((0, 0)) for row in rows] == [(255, 0, 0), (0, 0, 255)]


def test_the_named_suffix_wins_over_a_nearer_picture(tmp_path):
    write(tmp_path, "images/a.jpg", "all.json", [{"filename": "a.jpg", "lines": LINES}])
    Image.new("RGB", (80, 40), "red").save(tmp_path / "a.png")
    data = prepared(tmp_path, eval_ratio=0)
    assert images.decode(data.train.rows[0]["image"]).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(("units", "full_scale"), [("fractions", 1), ("percent", 100), ("thousandths", 1000)])
def test_other_units_are_refused_until_the_flag_names_them(units, full_scale, tmp_path):
    shares = np.array([[0.1, 0.2, 0.9, 0.25], [0.2, 0.9, 0.3, 0.4], [0.5, 0.5, 0.95, 0.8]])
    write(tmp_path, "a.png", "a.json", {"lines": (shares * full_scale).tolist()})
    image = Image.new("RGB", (1600, 1200), "white")
    for line in (shares * [1600, 1200, 1600, 1200]).tolist():
        ImageDraw.Draw(image).line(line, "black", 3)
    image.save(tmp_path / "a.png")
    with pytest.raises(DataError, match=f"--segment_units {units}"):
        prepared(tmp_path)
    row = prepared(tmp_path, segment_units=units).train.rows[0]
    assert opened(row, CONFIG)[1].reshape(-1, 4) == pytest.approx(shares)


def test_a_set_without_one_segment_is_refused(tmp_path):
    write(tmp_path, "a b.png", "all.json", [{**RECORD, "lines": []}])
    with pytest.raises(DataError, match="no training image has a segment"):
        prepared(tmp_path)


def test_what_is_passed_over_is_in_the_warnings(tmp_path):
    for part, lines in {"train": LINES, "valid": LINES[:1], "test": LINES[1:]}.items():
        write(tmp_path, f"images/{part}.png", f"{part}.json", [{"filename": f"{part}.png", "lines": lines, "k": [1]}])
    data = prepared(tmp_path)
    places = {place.removeprefix(f"{tmp_path}/") for each in data.report["warnings"] for place in each["places"]}
    assert places == {"test.json", "images/test.png", "train.json:2", "valid.json:2"} and "`k`" in warnings_of(data)
    (tmp_path / "train.json").rename(tmp_path / "mine.json")
    data = prepared(tmp_path)
    assert (data.train.rows["id"], data.eval.rows["id"]) == (["train"], ["valid"])
    assert "the test part" in warnings_of(data)


def test_the_preview_draws_and_lists_the_segments_in_the_originals_pixels(tmp_path):
    write(tmp_path, "a.png", "a.json", {"lines": [[30, 50, 270, 50]]})
    Image.new("RGB", (300, 400), "grey").save(tmp_path / "a.png")
    shown = show_image(prepared(tmp_path).train.rows[0])
    assert shown["segments"] == [[30, 50, 270, 50]] and shown["image"].size == (300, 400)
    assert [shown["image"].getpixel((150, y)) for y in (50, 60)] == [(255, 165, 0), (128, 128, 128)]


@pytest.mark.parametrize("seed", range(12))
def test_every_file_and_line_is_an_example_or_in_the_report(seed, tmp_path):
    chance = random.Random(seed)
    lines = []
    expected = {}
    bad_places = set()
    for index in range(14):
        fault = chance.choice([None, None, "cut", "no image", "no label", "stray", "blank"]) if index else None
        kind = chance.choice(["listed", "listed", "labelme", "npz"]) if index else "listed"
        image = tmp_path / f"p{index}.png"
        segment = [index, 5, 70, 30]
        if fault != "no image":
            Image.new("RGB", (80, 40)).save(image)
        if fault == "stray":
            image.with_suffix(".xml").write_text("notes")
            bad_places.add(str(image.with_suffix(".xml")))
        if fault == "blank":
            lines.append("")
        if fault in ("cut", "no label"):
            bad_places.add(str(image))
        if fault == "no label":
            continue

        end = -9 if fault == "cut" else None
        if kind == "listed":
            lines.append(json.dumps({"filename": image.name, "lines": [segment]})[:end])
            place = f"{tmp_path / 'all.jsonl'}:{len(lines)}"
        elif kind == "labelme":
            shape = {"shape_type": "line", "points": [segment[:2], segment[2:]]}
            image.with_suffix(".json").write_text(json.dumps({"imagePath": image.name, "shapes": [shape]})[:end])
            place = f"{image.with_suffix('.json')}:1"
        else:
            place = tmp_path / f"p{index}_label.npz"
            np.savez(place, lpos=np.reshape(segment, (1, 2, 2))[..., ::-1] * 128 / (40, 80))
            place.write_bytes(place.read_bytes()[:end])
        if fault in ("cut", "no image"):
            bad_places.add(str(place))
        else:
            expected[image.stem] = [segment]
    (tmp_path / "all.jsonl").write_text("\n".join(lines))

    data = prepared(tmp_path, skip_bad_rows=True, eval_ratio=0)
    assert {row["id"]: lines_of(row) for row in data.train.rows} == expected
    reported = {row["place"] for row in data.report["train"]["left_out"]}
    reported.update(place for warning in data.report["warnings"] for place in warning["places"])
    assert reported == bad_places


def test_augmentation_moves_the_labels_with_the_pixels():
    pixels, seen = np.zeros((40, 80, 3), np.uint8), set()
    pixels[14:16, 29:31] = 255
    row = {"image": images.encode(Image.fromarray(pixels)), "segments": np.array([30 / 80, 15 / 40, 0, 0]).tobytes()}
    for seed in range(20):
        varied = Augmentation(CONFIG, "both", 0.25, 0.3)(row, np.random.default_rng(seed))
        spot = varied["pixels"][..., 0].astype(float) - varied["pixels"][..., 0].min()
        centre = [(spot * (index + 0.5)).sum() / spot.sum() for index in np.indices(spot.shape)[::-1]]
        assert varied["segments"][0, 0] * (80, 40) == pytest.approx(centre, abs=0.25)
        seen.add(tuple(varied["segments"][0, 1] > 0.5))
    assert len(seen) == 4


KEYS = st.sampled_from(
    ["lines", "wires", "shapes", "points", "junctions", "edges_positive", "line_pos_coords", "content", "imagedata"]
)
LEAVES = st.none() | st.integers(0, 2) | st.text("a1", max_size=2) | st.sampled_from([POINTS, LINES, ON_GRID])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_record_gives_segments_or_a_reason(fields):
    try:
        assert from_record(fields).segments.shape[1:] == (2, 2)
    except BadRow as error:
        assert str(error)


WIREFRAME_YAML = """\
io: {logdir: logs/, datadir: data/, resume_from: , num_workers: 4, tensorboard_port: 0, validation_interval: 24000}
model:
  image: {mean: [109.7, 103.8, 98.6], stddev: [22.2, 22.1, 23.2]}
  batch_size: 6
  head_size: [[2], [1], [2]]
  loss_weight: {jmap: 7.0, lmap: 0}
  backbone: stacked_hourglass
  n_stc_negl: 41
  use_conv: 0
optim: {name: Adam, lr: 4.0e-4, amsgrad: True, weight_decay: 1.0e-4, max_epoch: 24, lr_decay_epoch: 10}
"""


def test_wireframe_yaml_is_read_as_options(tmp_path):
    (path := tmp_path / "wireframe.yaml").write_text(WIREFRAME_YAML)
    expected = {
        "output_dir": "logs/", "train_data": ["data/"], "dataloader_num_workers": 4, "eval_steps": 4000,
        "global_batch_size": 6, "jmap_weight": 7, "lmap_weight": 0, "n_stc_negl": 41, "optim": "adam", "amsgrad": True,
        "learning_rate": 1e-3, "weight_decay": 1e-4, "num_train_epochs": 24, "lr_decay_epochs": [10],
        "lr_scheduler_type": "step", "backbone": "resnet50",
    }  # fmt: skip
    options = parse(Options, ["--learning_rate", "1e-3", "--config", "linenet/published", "--config", str(path)])
    assert {name: getattr(options, name) for name in expected} == expected
    for old, new, message in (
        ("n_stc_negl", "n_stc", ":8: model.n_stc is"),
        ("conv: 0", "conv: 1", ":9:"),
        ("Adam", "SGD", ":10:"),
    ):
        path.write_text(WIREFRAME_YAML.replace(old, new))
        with pytest.raises(UserError, match=message):
            parse(Options, ["--config", str(path)])
