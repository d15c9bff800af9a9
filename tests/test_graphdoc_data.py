"""Pages and their OCR, in each format and as people save them."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from data_prep import images
from data_prep.cache import ignore
from data_prep.graphdoc.json_formats import from_json
from data_prep.graphdoc.pages import find_pages, read_page
from data_prep.graphdoc.prepare import DataSettings, prepare
from data_prep.prepared import PreparedData
from data_prep.rows import BadRow
from trainyard.errors import DataError

REGIONS = [("Name, please", [10, 10, 90, 30]), ("Ωmega 7", [150, 10, 190, 30])]
TSV_HEADER = "level page_num block_num par_num line_num word_num left top width height conf text"


def corners(box):
    x1, y1, x2, y2 = box
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]


def quad(box):
    return {
        f"{axis}{n}": value for n, point in enumerate(corners(box), 1) for axis, value in zip("xy", point, strict=True)
    }


FORMATS = {
    "funsd.json": json.dumps({"form": [{"text": text, "box": box, "label": "Q"} for text, box in REGIONS]}, indent=1),
    "cord.json": json.dumps(
        {"valid_line": [{"category": "q", "words": [{"text": text, "quad": quad(box)}]} for text, box in REGIONS]}
    ),
    "graphdoc.json": json.dumps([{"label": text, "points": corners(box)} for text, box in REGIONS]),
    "easyocr.json": json.dumps([[corners(box), text, 0.9] for text, box in REGIONS], ensure_ascii=False),
    "sroie.txt": "".join(",".join(map(str, np.ravel(corners(box)))) + f",{text}\n\n" for text, box in REGIONS),
    "tesseract.tsv": "\n".join(
        line.replace(" ", "\t")
        for line in (
            TSV_HEADER,
            "1 1 0 0 0 0 0 0 200 100 -1 ",
            "5 1 1 1 1 1 10 10 35 20 96 Name,",
            "5 1 1 1 1 2 50 10 40 20 96 please",
            "5 1 1 1 1 3 150 10 25 20 96 Ωmega",
            "5 1 1 1 1 4 180 10 10 20 96 7",
        )
    ),
}


def write_page(folder, name="page", regions=None):
    folder.mkdir(parents=True, exist_ok=True)
    Image.new("L", (200, 100), 250).save(folder / f"{name}.png")
    if regions is not None:
        form = [{"text": text, "box": box, "label": "ab"[index % 2]} for index, (text, box) in enumerate(regions)]
        (folder / f"{name}.json").write_text(json.dumps({"form": form}))


def only_page(folder):
    (files,) = find_pages(folder, ignore)
    return read_page(files, "eng")


def prepared(folder, classes_of="regions", **sources):
    data = DataSettings(
        [str(folder)], eval_ratio=0, sentence_encoders=["ngrams"], classes_of=classes_of, image_size=32, **sources
    )
    return PreparedData.open(prepare(data, None, 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_regions(name, encoding, tmp_path):
    write_page(tmp_path / "my images", "Scan 1")
    (tmp_path / "ocr").mkdir()
    (tmp_path / "ocr" / f"scan 1.{name.split('.')[1].upper()}").write_text(FORMATS[name], encoding, newline="\r\n")
    page = only_page(tmp_path)
    assert [(region.text, box) for region, box in zip(page.regions, page.boxes.tolist(), strict=True)] == REGIONS


def test_sroie_lines_are_labelled_by_its_key_fields(tmp_path):
    texts = [
        "OLD MILL CAFE",
        "12, Quay Road,",
        "East Yard",
        "Tea 9.00",
        "Date 01/02/2019",
        "Total",
        "9.00",
        "Cash 9.00",
    ]
    write_page(tmp_path / "img")
    fields = {"company": "OLD MILL CAFF", "address": "12, QUAY ROAD, EAST YARD", "date": "01/02/2019", "total": "$9.00"}
    rows = "".join(f"1,{y},9,{y},9,{y + 1},1,{y + 1},{text}\n" for y, text in enumerate(texts))
    for folder, content in (("box", rows), ("entities", json.dumps(fields))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "page.txt").write_text(content)
    labels = [region.label for region in only_page(tmp_path).regions]
    assert labels == ["company", "address", "address", "other", "date", "other", "total", "other"]


def test_odd_pages_are_kept_and_mended_boxes_counted(tmp_path):
    write_page(tmp_path, "mended", [("a", [90, 30, 10, 10]), ("b", [-5, 10, 300, 30]), ("", [1, 1, 5, 5])])
    write_page(tmp_path, "one", [("a", [1, 1, 5, 5])])
    write_page(tmp_path, "many", [("a", [index % 190, 1, 195, 5]) for index in range(2000)])
    write_page(tmp_path, "none", [])
    data = prepared(tmp_path)
    assert data.train.lengths.tolist() == [2001, 4, 2] and data.report["train"]["mended_boxes"] == 2
    assert np.frombuffer(data.train.rows[1]["boxes"], "<i2")[:8].tolist() == [25, 51, 230, 153, 0, 51, 512, 153]
    assert [row["id"] for row in data.report["train"]["left_out"]] == ["none"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"form":\n[', r"bad\.json:2: not JSON"),
        ('{"form": [{"text": "a", "box": [1, 2, 3]}]}', r"bad\.json: region 1: a box must be"),
        ('{"form": [{"text": "a", "box": [1, 2, 3, NaN]}]}', "finite"),
        ('{"form": [{"text": "a", "box": [1, 2, 3, 4]}]}', "no `label`"),
        ('{"width": 100, "height": 100, "form": []}', "for a picture of 100x100"),
        (json.dumps([{"text": "a", "box": [0.1, 0.2, 0.3, 0.4]}] * 2), "not shares"),
        (json.dumps([{"text": "a", "box": [50, 60, 30, 4]}] * 4), "not a corner and a size"),
        (json.dumps([{"text": "a", "box": [1, 2, 3, 4]}] * 5001), "over the limit"),
    ],
    ids=range(8),
)
def test_a_bad_page_is_named_or_skipped(content, message, tmp_path):
    write_page(tmp_path, "good", REGIONS)
    write_page(tmp_path, "bad")
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(DataError, match=message):
        prepared(tmp_path)
    assert list(prepared(tmp_path, skip_bad_rows=True).train.rows["id"]) == ["good"]


def test_class_folders(tmp_path):
    for name in ("train/Letter", "train/news article/1990"):
        write_page(tmp_path / name, regions=REGIONS)
    assert prepared(tmp_path / "train", "pages").report["classes"] == ["letter", "news article"]
    with pytest.raises(DataError, match="`train` would be a class"):
        prepared(tmp_path, "pages")


@pytest.mark.parametrize("kind", ["grey", "palette", "transparent", "16 bits", "bilevel tiff", "rotated"])
def test_every_kind_of_picture_opens_upright_as_rgb(kind, tmp_path):
    ink = np.zeros((20, 40), bool)
    ink[:5, :10] = True
    grey, exif = Image.fromarray(np.uint8(~ink) * 255), Image.Exif()
    exif[0x0112] = 6 if kind == "rotated" else 1
    picture = {
        "palette": grey.convert("P"),
        "transparent": Image.fromarray(np.uint8(ink[..., None] * [0, 0, 0, 255])),
        "16 bits": Image.fromarray(np.where(ink, 300, 65535).astype(np.uint16)),
        "bilevel tiff": grey.convert("1"),
        "rotated": grey.transpose(Image.Transpose.ROTATE_90),
    }.get(kind, grey)
    picture.save(path := tmp_path / ("a.tif" if "tiff" in kind else "a.png"), exif=exif)
    assert np.abs(np.asarray(images.open_image(path)).astype(int) - np.asarray(grey)[..., None]).max() <= 1


@pytest.mark.skipif(not shutil.which("tesseract") and not os.environ.get("CI"), reason="needs Tesseract")
def test_tesseract_reads_a_bare_page(tmp_path, monkeypatch):
    picture = Image.new("L", (600, 200), 255)
    ImageDraw.Draw(picture).text((50, 80), "Freight train", 0, ImageFont.load_default(40))
    picture.save(tmp_path / "-a page.png")
    page = only_page(tmp_path)
    assert [region.text for region in page.regions] == ["Freight train"] and abs(page.boxes[0, 0] - 50) < 8
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BadRow, match="not installed"):
        only_page(tmp_path)


KEYS = st.sampled_from(["form", "valid_line", "words", "box", "quad", "text", "label", "points", "category", "meta"])
LEAVES = st.none() | st.integers(0, 9) | st.text("a1", max_size=2) | st.just([1, 2, 3, 4])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4)))
def test_any_json_gives_regions_or_a_reason(content):
    try:
        assert all(len(region.box) == 4 and isinstance(region.text, str) for region in from_json(content).regions)
    except BadRow as error:
        assert str(error)
