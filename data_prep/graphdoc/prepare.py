"""Users' pages in; boxes, sentence vectors, labels and small images out."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from data_prep.cache import Watch
from data_prep.data_warnings import warn
from data_prep.examples import Example, make_examples, write_entries
from data_prep.graphdoc import tesseract
from data_prep.graphdoc.pages import Page, PageFiles, read_page
from data_prep.graphdoc.pairing import find_pages
from data_prep.graphdoc.regions import has_bio_prefix, links_of
from data_prep.parallel import PerRank, Workers
from data_prep.parts import Entry
from data_prep.pictures import images
from data_prep.pictures.image_names import absolute
from data_prep.pictures.label_units import Units
from data_prep.prepared import SPLITS, PreparedSplit, open_splits
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import BadRow, LeftOut
from data_prep.splits import storable
from modeling.devices import best_device
from modeling.graphdoc.config import OTHER
from modeling.graphdoc.sentences import MAX_CHARACTERS, NGRAMS, SentenceEncoder, encoder_files
from trainyard import data_rules
from trainyard.errors import DataError, UserError

FORMAT_VERSION = 1
_SOURCE = pa.struct({"file": pa.string(), "frame": pa.int32(), "width": pa.int32(), "height": pa.int32()})
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "boxes": pa.binary(),
        "sentences": pa.large_binary(),
        "image": pa.large_binary(),
        "classes": pa.list_(pa.string()),
        "mended_boxes": pa.int32(),
        # These two only serve the preview.
        "texts": pa.list_(pa.string()),
        "source": _SOURCE,
    }
)
_SCHEMA_WITH_LINKS = _SCHEMA.append(pa.field("links", pa.list_(pa.list_(pa.int32()))))
_NOT_CLASSES = {
    "train", "test", "val", "valid", "validation", "dev", "images", "training_data", "testing_data",
}  # fmt: skip
_PLACEHOLDERS = ("###", "TEMPORARY", "待识别")  # PPOCRLabel's, for text that is illegible or not yet read


@dataclass(kw_only=True)
class DataSettings(Sources):
    sentence_encoders: list[str]
    classes_of: str | None = None
    """`regions`, `pages`, or None for unlabelled data."""
    image_size: int | None = None
    """None for a model without pixels."""
    ocr_language: str = "eng"
    box_units: Units | None = None
    pdf_dpi: int | None = None
    with_links: bool = False


def prepare(settings: DataSettings, cache_dir: str | None, workers: int | None) -> Path:
    identity = {"format": FORMAT_VERSION, **asdict(settings), "tesseract": tesseract.is_installed()}
    added_settings = {"box_units": None, "pdf_dpi": None, "with_links": False}
    write = partial(_write, settings)
    return prepare_once("graphdoc", identity, write, cache_dir, workers, added_settings=added_settings)


def _write(settings: DataSettings, folder: Path, watch: Watch, pool: Workers) -> Report:
    encoder_folders = [Path(name) for name in settings.sentence_encoders if name != NGRAMS]
    model_files = [file for encoder_folder in encoder_folders for file in encoder_files(encoder_folder)]
    for file in model_files:
        watch(file)
    tesseract.check_language(settings.ocr_language)
    schema = _SCHEMA_WITH_LINKS if settings.with_links else _SCHEMA
    encoder = PerRank(partial(SentenceEncoder, settings.sentence_encoders))

    def read(entry: Entry) -> Iterator[Example | LeftOut]:
        return make_examples(
            pool,
            schema,
            partial(_example, settings, encoder),
            find_pages(entry.path, watch, entry=entry),
            step="Reading pages",
            items_per_shard=16,
            depends_on=model_files,
            in_threads=bool(encoder_folders) and best_device().type != "cpu",
        )

    report = write_entries(folder, schema, settings, read)
    train, evaluation = open_splits(folder)
    for name, split in zip(SPLITS, (train, evaluation), strict=True):
        if split:
            report[name]["mended_boxes"] = sum(split.rows["mended_boxes"])
        if split and settings.with_links:
            report[name]["links"] = sum(map(len, split.rows["links"]))
    if train and settings.with_links and not report["train"]["links"]:
        raise DataError("--task link needs regions with FUNSD's `id` and `linking`, and --train_data has no link")
    train_classes = _classes_in(train)
    eval_classes = _classes_in(evaluation)
    held_out_classes = set() if settings.eval_data else eval_classes
    report["classes"] = sorted(train_classes | held_out_classes)
    if train and settings.classes_of:
        _check_classes(report["classes"], settings.classes_of)
        for name in sorted(held_out_classes - train_classes):
            warn("--train_data", f"the class `{name}` is only on pages that are held out, so it cannot be learned")
    if settings.classes_of == "regions" and eval_classes == {OTHER}:
        warn("--eval_data", f"all regions of the evaluation pages are `{OTHER}`, so their F1 is always 0")
    return {**report, "sentence_size": encoder.value([""]).shape[1]}


def _classes_in(split: PreparedSplit | None) -> set[str]:
    return set(itertools.chain.from_iterable(split.rows["classes"])) if split else set()


def _check_classes(classes: list[str], classes_of: str) -> None:
    names_of_parts = _NOT_CLASSES.intersection(classes)
    if classes_of == "pages" and names_of_parts:
        raise DataError(f"`{min(names_of_parts)}` would be a class. Give the folder whose own folders are the classes")
    if len(classes) < 2:
        raise DataError(f"all {classes_of} of --train_data have the one class `{classes[0]}`")
    tags = [name for name in classes if has_bio_prefix(name)]
    if classes_of == "regions" and any(name.startswith(("b", "i")) for name in tags):
        warn(
            "--train_data",
            f"labels such as `{tags[0].upper()}` are BIO tags. They are kept as written: each prefix, B- or I-, makes "
            "a class of its own, and F1 counts regions and not whole entities",
        )


def _example(
    settings: DataSettings, encoder: PerRank[SentenceEncoder], files: PageFiles | LeftOut
) -> Example | LeftOut:
    if isinstance(files, LeftOut):
        return files
    if settings.classes_of == "regions" and not files.has_ocr:
        reason = "there is no file of its name with labelled regions, and no label file lists it"
        return LeftOut(files.place, reason, malformed=not files.may_lack_labels, id=files.id, set_aside=True)
    try:
        if settings.classes_of == "pages" and not files.page_class:
            raise BadRow("it is not in a class folder")
        page = read_page(
            files,
            settings.ocr_language,
            box_units=settings.box_units,
            pdf_dpi=settings.pdf_dpi,
            with_links=settings.with_links,
        )
        classes = _classes_of(page, files, settings.classes_of)
        links = links_of(page.regions) if settings.with_links else []
    except BadRow as error:
        return LeftOut(files.place, str(error), id=files.id)
    except UserError as error:
        return LeftOut.from_error(error, files.place, files.id)
    if page.doubts and not data_rules.is_earlier_run():
        return LeftOut(files.place, page.doubts[0], malformed=False, id=files.id)
    if not page.regions and settings.classes_of != "pages":
        return LeftOut(files.place, "it has no text region", malformed=False, id=files.id)

    texts = [region.text for region in page.regions]
    _warn_of_odd_texts(texts, files.place)
    boxes = page.frame_boxes.numpy().astype("<i2").tobytes()
    image = None
    if settings.image_size:
        image = images.resized(page.image, settings.image_size, settings.image_size)
    row: dict[str, Any] = {
        "id": files.id,
        "boxes": boxes,
        "sentences": encoder.value(texts).numpy().astype("<f2").tobytes(),
        "image": images.encode(image) if image else None,
        "classes": [storable(name) for name in classes],
        "mended_boxes": page.mended,
        "texts": [storable(text[:MAX_CHARACTERS]) for text in texts],
        "source": {
            "file": storable(str(absolute(files.image))),
            "frame": files.frame,
            "width": page.image.width,
            "height": page.image.height,
        },
    }
    # The vectors stay out of this. They round differently on another processor, and the run must still resume there.
    content = repr((texts, boxes, classes)).encode()
    if settings.with_links:
        row["links"] = [list(link) for link in links]
        content += repr(links).encode()
    if image:
        content += image.tobytes()
    return Example(files.place, row, len(texts) + 1, content, page.notes, origin=str(files.image.resolve()))


def _classes_of(page: Page, files: PageFiles, classes_of: str | None) -> list[str]:
    if classes_of == "pages" and files.page_class:
        return [files.page_class]
    classes = []
    if classes_of == "regions":
        for number, region in enumerate(page.regions, 1):
            if region.label is None:
                raise BadRow(f"region {number} has no `label`, which the tasks label and link need")
            classes.append(region.label)
    return classes


def _warn_of_odd_texts(texts: list[str], place: str) -> None:
    if not any(texts):
        warn(place, "no text was found for this page")
    if any(len(text) > MAX_CHARACTERS for text in texts):
        warn(place, f"a region's text is cut to {MAX_CHARACTERS:,} characters")
    for placeholder in _PLACEHOLDERS:
        if placeholder in texts:
            warn(place, f"a region's text is the placeholder `{placeholder}`, which is trained on as it stands")
