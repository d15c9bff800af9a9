"""Writes pages and their labels in each format, and reads them as a script does."""

import json

from PIL import Image, ImageDraw

from data_prep.cache import ignore
from data_prep.data_warnings import collecting_warnings
from data_prep.graphdoc.pages import PageFiles, read_page
from data_prep.graphdoc.pairing import find_pages
from data_prep.graphdoc.prepare import DataSettings, prepare
from data_prep.prepared import PreparedData

SIZE = (200, 100)
REGIONS = [("Name, please", [10, 10, 90, 30]), ("Ωmega 7", [150, 10, 190, 30])]


def corners(box):
    x1, y1, x2, y2 = box
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]


def form(regions):
    """The regions are labelled `a` and `b` in turn."""
    return [{"text": text, "box": box, "label": "ab"[index % 2]} for index, (text, box) in enumerate(regions)]


def write_page(folder, name="page", regions=None):
    folder.mkdir(parents=True, exist_ok=True)
    Image.new("L", SIZE, 250).save(folder / f"{name}.png")
    if regions is not None:
        (folder / f"{name}.json").write_text(json.dumps({"form": form(regions)}))


def inked_page(size, boxes):
    """Stripes stand in for text."""
    image = Image.new("L", size, 255)
    pen = ImageDraw.Draw(image)
    for x1, y1, x2, y2 in boxes:
        for x in range(round(x1), round(x2), size[0] // 60):
            pen.rectangle([x, y1, x + size[0] // 150, y2], fill=0)
    return image


def ppocrlabel_line(image, regions):
    entries = [
        {"transcription": entry["text"], "points": corners(entry["box"]), "key_cls": entry["label"]}
        for entry in form(regions)
    ]
    return f"{image}\t{json.dumps(entries, ensure_ascii=False)}"


def xfund_document(image, regions):
    return {"img": {"fname": image, "width": SIZE[0], "height": SIZE[1]}, "document": form(regions)}


def in_percent(box):
    x1, y1, x2, y2 = box
    return {"x": x1 / 2, "y": y1, "width": (x2 - x1) / 2, "height": y2 - y1, "rotation": 0}


def label_studio_task(image, regions):
    results = []
    for index, entry in enumerate(form(regions)):
        result = {"id": f"r{index}", "original_width": SIZE[0], "original_height": SIZE[1]}
        for kind, value in (("rectangle", {}), ("labels", {"labels": [entry["label"].upper()]})):
            results.append({**result, "type": kind, "value": {**in_percent(entry["box"]), **value}})
        results.append({**result, "type": "textarea", "value": {**in_percent(entry["box"]), "text": [entry["text"]]}})
    return {"data": {"ocr": image}, "annotations": [{"result": results}]}


def label_studio_minimal_task(image, regions):
    labels = [{**in_percent(entry["box"]), "labels": [entry["label"]]} for entry in form(regions)]
    return {"ocr": image, "annotation_id": 1, "label": labels, "transcription": [text for text, _ in regions]}


def write_pdf(path, pages, rotation=0, typed=None):
    """Each page is 200 by 100 points, and is a list of (text, x, y) with y counted upwards from its foot.

    `typed` is the value of a form's field, which lies from (100, 40) to (180, 55) on the first page.
    """
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    field = f"{4 + 2 * len(pages)} 0 R"
    acro_form = f"/AcroForm << /Fields [{field}] /DR << /Font << /F1 3 0 R >> >> >>"
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {acro_form if typed else ''} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for texts in pages:
        drawing = "\n".join(f"BT /F1 10 Tf {x} {y} Td ({text}) Tj ET" for text, x, y in texts)
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 200 100] /Rotate {rotation}"
        if typed and texts is pages[0]:
            page += f" /Annots [{field}]"
        objects.append(f"<< {page} /Resources << /Font << /F1 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream")
    widget = "/Type /Annot /Subtype /Widget /FT /Tx /F 4 /T (name) /Rect [100 40 180 55] /DA (/F1 10 Tf 0 g)"
    objects.append(f"<< {widget} /V ({typed}) >>")
    content = "%PDF-1.4\n"
    offsets = ""
    for number, body in enumerate(objects, 1):
        offsets += f"{len(content):010d} 00000 n \n"
        content += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(objects) + 1
    table = f"xref\n0 {count}\n0000000000 65535 f \n{offsets}"
    path.write_text(f"{content}{table}trailer\n<< /Size {count} /Root 1 0 R >>\nstartxref\n{len(content)}\n%%EOF\n")


def read_all(source, **options):
    """Gives the pages by id, the rows that were left out, and the warnings' text."""
    with collecting_warnings() as warnings:
        found = list(find_pages(source, ignore))
        pages = {files.id: read_page(files, "eng", **options) for files in found if isinstance(files, PageFiles)}
    return pages, [row for row in found if not isinstance(row, PageFiles)], json.dumps(warnings.as_list())


def only_page(source, **options):
    pages, left_out, _ = read_all(source, **options)
    assert left_out == []
    (page,) = pages.values()
    return page


def texts_and_boxes(page):
    return [(region.text, box) for region, box in zip(page.regions, page.boxes.round(6).tolist(), strict=True)]


def prepared(source, classes_of="regions", **settings):
    settings = {"eval_ratio": 0, "image_size": 32, **settings}
    data = DataSettings([str(source)], sentence_encoders=["ngrams"], classes_of=classes_of, **settings)
    return PreparedData.open(prepare(data, None, 1))


def warnings_of(data):
    return json.dumps(data.report["warnings"], ensure_ascii=False)
