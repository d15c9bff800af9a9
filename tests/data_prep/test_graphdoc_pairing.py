"""Which labels belong to which page: files named after an image, files that list pages, PDFs and TIFFs."""

import gzip
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_prep.cache import ignore
from data_prep.graphdoc import pdf
from data_prep.graphdoc.pairing import find_pages
from data_prep.pictures.image_finder import ImageIndex
from data_prep.rows import BadRow
from tests.page_files import (
    REGIONS,
    SIZE,
    corners,
    form,
    label_studio_minimal_task,
    label_studio_task,
    only_page,
    ppocrlabel_line,
    prepared,
    read_all,
    texts_and_boxes,
    warnings_of,
    write_page,
    write_pdf,
    xfund_document,
)
from trainyard.errors import DataError

OTHER_REGIONS = [("Fare", [20, 40, 60, 60]), ("4.20", [100, 40, 140, 60])]
PAGES = {"my scan": REGIONS, "b": OTHER_REGIONS}


def each_page(write, pattern):
    return [write(pattern.format(name), regions) for name, regions in PAGES.items()]


def json_page(image, regions):
    return json.dumps({"image": image, "regions": form(regions)})


def uploaded(image, regions):
    return label_studio_task(f"/data/upload/3/0a1b2c3d-{image.replace(' ', '_')}", regions)


LISTS = {
    "ppocrlabel": ("scans/Label.txt", "\n".join(each_page(ppocrlabel_line, "scans/{}.png"))),
    "ppocrlabel, renamed": ("scans/Label.txt", "\n\n".join(each_page(ppocrlabel_line, "old\\{}.png"))),
    "paddleocr's list": ("labels.txt", "\n".join(each_page(ppocrlabel_line, "{}.png"))),
    "xfund": ("en.json", json.dumps({"documents": each_page(xfund_document, "{}.jpg")})),
    "xfund, indented": ("en.json", json.dumps({"documents": each_page(xfund_document, "{}.png")}, indent=2)),
    "label studio": ("project.json", json.dumps(each_page(uploaded, "{}.png"), indent=2)),
    "label studio, local": ("p.json", json.dumps(each_page(label_studio_task, "/data/local-files/?d=scans/{}.png"))),
    "label studio, minimal": ("p.json", json.dumps(each_page(label_studio_minimal_task, "s3://bucket/{}.png?v=1"))),
    "jsonl": ("pages.jsonl", "\n".join(each_page(json_page, "scans/{}.png"))),
    "packed": ("pages.jsonl.gz", "\n".join(each_page(json_page, "{}.png"))),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", LISTS)
def test_every_list_gives_the_same_pages(kind, encoding, tmp_path):
    for name in PAGES:
        write_page(tmp_path / "scans", name)
    name, text = LISTS[kind]
    content = text.replace("\n", "\r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    for source in (tmp_path, tmp_path / name):
        pages, left_out, _ = read_all(source)
        assert {Path(name).name: texts_and_boxes(page) for name, page in pages.items()} == PAGES and not left_out
        assert all([region.label for region in page.regions] == ["a", "b"] for page in pages.values())


def test_label_studio_rotations_and_annotators(tmp_path):
    write_page(tmp_path, "a")
    write_page(tmp_path, "b")
    task = label_studio_task("a.png", [("down", [100, 20, 160, 30])])
    for result in task["annotations"][0]["result"]:
        result["value"]["rotation"] = 90
    task["annotations"][0]["ground_truth"] = True
    task["annotations"] += label_studio_task("a.png", REGIONS)["annotations"]
    skipped = {"data": {"ocr": "b.png"}, "annotations": [{"was_cancelled": True, "result": []}]}
    (tmp_path / "export.json").write_text(json.dumps([task, skipped]))
    pages, left_out, warnings = read_all(tmp_path / "export.json")
    assert texts_and_boxes(pages["a"]) == [("down", [90, 20, 100, 80])] and "several annotations" in warnings
    assert [(row.malformed, row.reason) for row in left_out] == [(False, "nobody has annotated this task")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["scans/a.png", "scene7/b.png"], r"list\.txt:2: there is no image scene7/b\.png\. .*b\.png has its name"),
        (["/one/a.png", "/two/a.png"], r"list\.txt:1: both /one/a\.png and /two/a\.png are named"),
        (["a.png", "a.png"], r"both .*list\.txt:1 and .*list\.txt:2 hold its regions"),
    ],
)
def test_a_record_is_never_put_on_another_picture(names, message, tmp_path):
    write_page(tmp_path / "scans", "a")
    write_page(tmp_path / "scans", "b")
    (tmp_path / "list.txt").write_text("\n".join(map(ppocrlabel_line, names, PAGES.values())))
    with pytest.raises(DataError, match=message):
        prepared(tmp_path)


@pytest.mark.parametrize(
    ("files", "pairs"),
    [
        ("images/doc1/p.png images/doc2/p.png ocr/doc1/p.json ocr/doc2/p.json", {0: 2, 1: 3}),
        ("images/doc1/p.png ocr/doc2/p.json", {}),
        ("bills/1.png bills/1.json bills/2.json letters/2.png letters/3.png letters/3.json", {0: 1, 4: 5}),
        ("task1/p.png task2/p.json", {0: 1}),
        ("a.png a.jpg a.png.json a.jpg.json", {0: 2, 1: 3}),
        ("a.pdf a.png a.json", {1: 2}),
    ],
)
def test_a_file_is_paired_only_with_its_own_image(files, pairs, tmp_path):
    paths = [tmp_path / name for name in files.split()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("[]")
    found = [page for page in find_pages(tmp_path, ignore) if getattr(page, "ocr", None)]
    assert {paths.index(page.image): paths.index(*page.ocr) for page in found} == pairs


def plainly_nearest(images, label_file):
    for folder in label_file.parents:
        below = [image for image in images if image.is_relative_to(folder)]
        foreign = {image: len(image.parts) - len({*image.parent.parts} & {*label_file.parent.parts}) for image in below}
        if below:
            return sorted(image for image in below if foreign[image] == min(foreign.values()))
    return []


def test_the_index_finds_what_comparing_all_pictures_finds():
    chance = random.Random(0)

    def somewhere(name):
        return Path("/data", *chance.choices("abcde", k=chance.randint(0, 4)), name)

    for _ in range(300):
        images = {somewhere("p.png") for _ in range(8)}
        label_file = somewhere("p.json")
        assert ImageIndex(images).nearest("P", label_file) == plainly_nearest(images, label_file)


def test_the_work_of_pairing_grows_with_the_pages():
    def calls(documents):
        count = 0

        def count_call(*_):
            nonlocal count
            count += 1

        sys.setprofile(count_call)
        try:
            index = ImageIndex(Path(f"/data/images/train/doc{number}/page1.png") for number in range(documents))
            for number in range(documents):
                (image,) = index.nearest("page1", Path(f"/data/ocr/train/doc{number}/page1.json"))
                assert image.parent.name == f"doc{number}"
        finally:
            sys.setprofile(None)
        return count

    assert calls(400) < 4.5 * calls(100)


def test_a_test_split_below_the_training_data_is_named(tmp_path):
    write_page(tmp_path / "training_data", regions=REGIONS)
    write_page(tmp_path / "testing_data", regions=OTHER_REGIONS)
    assert "testing_data" in warnings_of(prepared(tmp_path))
    assert prepared(tmp_path / "training_data").report["warnings"] == []


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_pdfs_own_text_is_boxed_where_it_is_drawn(rotation, tmp_path):
    write_pdf(tmp_path / "a.pdf", [[("Freight train", 10, 80), ("No. 41", 150, 80)], [("Coal", 30, 20)]], rotation)
    pages, _, _ = read_all(tmp_path)
    assert {name: [region.text for region in page.regions] for name, page in pages.items()} == {
        "a_page1": ["Freight train", "No. 41"],
        "a_page2": ["Coal"],
    }
    for page in pages.values():
        ink = np.asarray(page.image.convert("L")) < 128
        for x1, y1, x2, y2 in page.boxes.astype(int):
            assert ink[y1:y2, x1:x2].mean() > 0.05
            ink[y1 - 1 : y2 + 1, x1 - 1 : x2 + 1] = False
        assert not ink.any()


def test_what_is_typed_into_a_pdf_form_is_read(tmp_path):
    write_pdf(tmp_path / "a.pdf", [[("Name:", 10, 44)]], typed="Ashby")
    page = only_page(tmp_path, pdf_dpi=72)
    assert [region.text for region in page.regions] == ["Name:", "Ashby"]
    x1, y1, x2, y2 = page.boxes[1].astype(int)
    assert x1 >= 100 and y1 >= 44 and np.asarray(page.image)[y1:y2, x1:x2].min() < 128


def test_a_scanned_pdf_has_no_text_of_its_own(tmp_path):
    Image.new("L", SIZE, 200).save(tmp_path / "scan.pdf")
    assert pdf.embedded_text(tmp_path / "scan.pdf", 0, SIZE) is None


def test_pixels_on_a_pdf_need_their_resolution(tmp_path):
    write_pdf(tmp_path / "a.pdf", [[]])
    (tmp_path / "a.json").write_text(json.dumps(form(REGIONS)))
    with pytest.raises(BadRow, match="--pdf_dpi"):
        only_page(tmp_path)
    page = only_page(tmp_path, pdf_dpi=72)
    assert page.image.size == SIZE and texts_and_boxes(page) == REGIONS


def test_a_damaged_pdf_is_a_malformed_row(tmp_path):
    (tmp_path / "a.pdf").write_text("%PDF-1.4 and nothing more")
    with pytest.raises(DataError, match=r"a\.pdf is not a PDF that can be read"):
        prepared(tmp_path, None)


def tesseract_rows(number, regions):
    yield f"1\t{number}\t0\t0\t0\t0\t0\t200\t100\t"
    for line, (text, (x1, y1, x2, y2)) in enumerate(regions):
        yield f"5\t{number}\t1\t1\t{line}\t{x1}\t{y1}\t{x2 - x1}\t{y2 - y1}\t{text}"


def paddle_result(index, regions):
    columns = {"rec_texts": [text for text, _ in regions], "rec_boxes": [box for _, box in regions]}
    return json.dumps({"input_path": "doc.tif", "page_index": index, **columns})


TSV_HEADER = "level\tpage_num\tblock_num\tpar_num\tline_num\tleft\ttop\twidth\theight\ttext"
FILES_OF_TWO_PAGES = {
    "tesseract": {"doc.tsv": "\n".join([TSV_HEADER, *tesseract_rows(1, REGIONS), *tesseract_rows(2, OTHER_REGIONS)])},
    "paddleocr 2": {"doc.json": json.dumps([[[corners(box), [t, 1]] for t, box in page] for page in PAGES.values()])},
    "paddleocr 3": {"doc_0_res.json": paddle_result(0, REGIONS), "doc_1_res.json": paddle_result(1, OTHER_REGIONS)},
    "a file each": {"doc_page1.json": json.dumps(form(REGIONS)), "doc-2.json": json.dumps(form(OTHER_REGIONS))},
}


def write_tiff(path):
    Image.new("L", SIZE, 240).save(path, save_all=True, append_images=[Image.new("L", SIZE, 220)])


@pytest.mark.parametrize("kind", FILES_OF_TWO_PAGES)
def test_each_page_of_a_tiff_gets_its_own_regions(kind, tmp_path):
    write_tiff(tmp_path / "doc.tif")
    for name, text in FILES_OF_TWO_PAGES[kind].items():
        (tmp_path / name).write_text(text)
    for source in (tmp_path, tmp_path / "doc.tif"):
        pages, left_out, _ = read_all(source)
        assert list(pages) == ["doc_page1", "doc_page2"] and not left_out
        assert [texts_and_boxes(page) for page in pages.values()] == [REGIONS, OTHER_REGIONS]
        assert [page.image.getpixel((0, 0))[0] for page in pages.values()] == [240, 220]


def test_pages_that_are_counted_from_zero_are_not_shifted(tmp_path):
    write_tiff(tmp_path / "doc.tif")
    for number in (0, 1):
        (tmp_path / f"doc_{number}.json").write_text(json.dumps(form(REGIONS)))
    write_page(tmp_path, "good", REGIONS)
    data = prepared(tmp_path, skip_bad_rows=True)
    assert list(data.train.rows["id"]) == ["good"]
    assert "counted from 1 to 2" in data.report["train"]["left_out"][0]["reason"]


def write_mixed_folder(folder, chance):
    """Gives each good page's text by its id, and the places of all that is not good."""
    texts = {}
    bad_places = []
    lists = {"list.txt": [], "list.jsonl": [], "studio.jsonl": []}
    writers = [ppocrlabel_line, json_page, lambda *page: json.dumps(label_studio_task(*page))]
    for index in range(14):
        name = f"{chance.choice(['a', 'b c'])}/p{index}"
        regions = [(f"text {index}", REGIONS[0][1]), REGIONS[1]]
        image = folder / f"{name}.png"
        kind = chance.choice(["own", "listed", "listed"]) if index else "own"
        fault = (
            chance.choice([None, None, "cut", "no image", "no label", "stray file", "blank line"]) if index else None
        )
        image.parent.mkdir(exist_ok=True)
        if fault != "no image":
            write_page(image.parent, image.stem)
        if fault in ("cut", "no label"):
            bad_places.append([str(image)])
        if fault == "stray file":
            stray = image.with_name(f"stray{index}{chance.choice(['.xml', '.txt', '.json', ''])}")
            stray.write_text("notes")
            bad_places.append([str(stray)])
        if fault == "no label":
            continue

        if kind == "own":
            place = image.with_suffix(".json")
            place.write_text(json.dumps(form(regions))[: -9 if fault == "cut" else None])
        else:
            (list_name, lines), write = chance.choice(list(zip(lists.items(), writers, strict=True)))
            if not lines:  # a file is known as a list by a sound row
                write_page(folder, f"first of {list_name}")
                lines.append(write(f"first of {list_name}.png", REGIONS))
                texts[f"first of {list_name}"] = REGIONS[0][0]
            if fault == "blank line":
                lines.append(" ")
            lines.append(write(f"{name}.png", regions)[: -9 if fault == "cut" else None])
            place = f"{folder / list_name}:{len(lines)}"
        if fault == "cut":  # the page is reported under its own name, or under its label's
            bad_places[-1].append(f"{place}:1" if kind == "own" else place)
        if fault == "no image" or (fault == "cut" and kind == "listed"):
            bad_places.append([str(place)])
        if fault not in ("cut", "no image"):
            texts[name] = regions[0][0]
    for name, lines in lists.items():
        if lines:
            (folder / name).write_text("\n".join(lines))
    return texts, bad_places


@pytest.mark.parametrize("seed", range(12))
def test_every_file_and_line_is_an_example_or_in_the_report(seed, tmp_path):
    texts, bad_places = write_mixed_folder(tmp_path, random.Random(seed))
    data = prepared(tmp_path, skip_bad_rows=True, image_size=None)
    assert {row["id"]: row["texts"][0] for row in data.train.rows} == texts
    reported = {row["place"] for row in data.report["train"]["left_out"]}
    reported.update(place for warning in data.report["warnings"] for place in warning["places"])
    assert [places for places in bad_places if reported.isdisjoint(places)] == []
