"""Users' pages in; boxes, sentence vectors, labels and small images out."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from data_prep import images
from data_prep.cache import Watch
from data_prep.examples import Example, write_splits
from data_prep.graphdoc import tesseract
from data_prep.graphdoc.pages import PageFiles, find_pages, read_page
from data_prep.parallel import Workers
from data_prep.prepared import SPLITS, open_split, open_splits
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import BadRow, LeftOut
from modeling.graphdoc.sentences import NGRAMS, SentenceEncoder, encoder_files
from trainyard.errors import DataError, UserError

FORMAT_VERSION = 1
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "boxes": pa.binary(),
        "sentences": pa.large_binary(),
        "image": pa.large_binary(),
        "classes": pa.list_(pa.string()),
        "mended_boxes": pa.int32(),
    }
)
_NOT_CLASSES = {"train", "test", "val", "valid", "validation", "dev", "images", "training_data", "testing_data"}


@dataclass(kw_only=True)
class DataSettings(Sources):
    sentence_encoders: list[str]
    classes_of: str | None = None
    """`regions`, `pages`, or None for unlabelled data."""
    image_size: int | None = None
    """None for a model without pixels."""
    ocr_language: str = "eng"


def prepare(settings: DataSettings, cache_dir: str | None, workers: int | None) -> Path:
    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        for name in settings.sentence_encoders:
            for file in () if name == NGRAMS else encoder_files(Path(name)):
                watch(file)
        tesseract.check_language(settings.ocr_language)
        encoder = SentenceEncoder(settings.sentence_encoders)

        def read(source: Path) -> Iterator[Example | LeftOut]:
            return pool.map(partial(_example, settings, encoder), find_pages(source, watch))

        report = write_splits(folder, _SCHEMA, settings, read)
        for name, split in zip(SPLITS, open_splits(folder), strict=True):
            if split:
                report[name]["mended_boxes"] = sum(split.rows["mended_boxes"])
        whole = open_split(folder, "train")  # with the held-out rows
        report["classes"] = sorted({name for names in whole.rows["classes"] for name in names}) if whole else []
        if whole and settings.classes_of:
            _check_classes(report["classes"], settings.classes_of)
        return {**report, "sentence_size": encoder([""]).shape[1]}

    identity = {"format": FORMAT_VERSION, **asdict(settings), "tesseract": tesseract.is_installed()}
    return prepare_once("graphdoc", identity, write, cache_dir, workers)


def _check_classes(classes: list[str], classes_of: str) -> None:
    if classes_of == "pages" and (odd := _NOT_CLASSES.intersection(classes)):
        raise DataError(f"`{min(odd)}` would be a class. Give the folder whose own folders are the classes")
    if len(classes) < 2:
        raise DataError(f"all {classes_of} of --train_data have the one class `{classes[0]}`")


def _example(settings: DataSettings, encoder: SentenceEncoder, files: PageFiles | LeftOut) -> Example | LeftOut:
    if isinstance(files, LeftOut):
        return files
    try:
        if settings.classes_of == "pages" and not files.page_class:
            raise BadRow("it is not in a class folder")
        if settings.classes_of == "regions" and not files.ocr:
            raise BadRow("there is no file of its name with labelled regions")
        page = read_page(files, settings.ocr_language)
        labels = [region.label for region in page.regions]
        if settings.classes_of == "regions" and None in labels:
            raise BadRow(f"region {labels.index(None) + 1} has no `label`, which --task label needs")
    except BadRow as error:
        return LeftOut(files.place, str(error), id=files.id)
    except UserError as error:
        return LeftOut.from_error(error, files.place, files.id)
    if not page.regions and settings.classes_of != "pages":
        return LeftOut(files.place, "it has no text region", malformed=False, id=files.id)

    texts, boxes = [region.text for region in page.regions], page.frame_boxes.numpy().astype("<i2").tobytes()
    size, classes = settings.image_size, {"regions": labels, "pages": [files.page_class], None: []}[settings.classes_of]
    image = images.resized(page.image, size, size) if size else None
    row = {
        "id": files.id,
        "boxes": boxes,
        "sentences": encoder(texts).numpy().astype("<f2").tobytes(),
        "image": images.encode(image) if image else None,
        "classes": classes,
        "mended_boxes": page.mended,
    }
    # Not the vectors: they round differently on another processor, and the run must still resume there.
    content = repr((texts, boxes, classes)).encode() + (image.tobytes() if image else b"")
    return Example(files.place, row, len(texts) + 1, content, page.notes)
