"""Pairs each page image with the files of its name, and reads them into one page."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from data_prep import images, tables
from data_prep.cache import Watch
from data_prep.folders import files_below
from data_prep.graphdoc import sroie, tesseract
from data_prep.graphdoc.json_formats import from_json, read_json_file
from data_prep.graphdoc.regions import Ocr, Region, class_name, mended_boxes
from data_prep.rows import BadRow, LeftOut
from modeling.graphdoc.config import FRAME
from trainyard.errors import DataError
from trainyard.text_files import read_lines

MAX_REGIONS = 5000
_OCR_SUFFIXES = (".json", ".tsv", ".txt", ".csv")
_OCR_FOLDERS = ("annotations", "json", "box", "ocr")


@dataclass
class PageFiles:
    image: Path
    id: str
    page_class: str | None = None
    """The folder that it is in, just below the one that was given."""
    ocr: list[Path] = field(default_factory=list)

    @property
    def place(self) -> str:
        return str(self.ocr[0] if self.ocr else self.image)


@dataclass
class Page:
    image: Image.Image
    regions: list[Region]
    boxes: np.ndarray
    """Mended, in the image's pixels."""
    scale: np.ndarray
    """From the regions' own boxes to those pixels."""
    mended: int
    notes: list[str]

    @property
    def frame_boxes(self) -> torch.Tensor:
        return torch.from_numpy(self.boxes * FRAME / np.tile(self.image.size, 2)).long()


class ImageIndex:
    """Pictures by their name without its suffix, in any letter case."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._below: dict[tuple[str, Path], list[Path]] = defaultdict(list)
        for image in images:
            for folder in image.parents:
                self._below[image.stem.lower(), folder].append(image)

    def nearest(self, stem: str, label_file: Path) -> list[Path]:
        """Those that share the deepest folder with the label's file, and then the most folder names."""
        for folder in label_file.parents:
            if found := self._below.get((stem.lower(), folder)):
                shared = [len({*image.parent.parts} & {*label_file.parent.parts}) - len(image.parts) for image in found]
                return [image for image, count in zip(found, shared, strict=True) if count == max(shared)]
        return []


def find_pages(source: Path, watch: Watch) -> Iterator[PageFiles | LeftOut]:
    if source.is_dir():
        root, files = source, list(files_below(source, watch))
    elif images.is_image(source):
        folders = [source.parent, *(source.absolute().parent.parent / name for name in _OCR_FOLDERS)]
        beside = [folder / (source.stem + suffix) for folder in folders for suffix in _OCR_SUFFIXES]
        for path in (source, *beside):
            watch(path)
        yield PageFiles(
            source, source.stem, None, list(dict.fromkeys(path.resolve() for path in beside if path.is_file()))
        )
        return
    else:
        raise DataError(
            f"{source} is not a picture. Give a page image, or the folder that holds the images and their OCR"
        )
    pages = {}
    for image in filter(images.is_image, files):
        *folders_above, _ = (relative := image.relative_to(root)).parts
        pages[image] = PageFiles(
            image, relative.with_suffix("").as_posix(), class_name(folders_above[0]) if folders_above else None
        )
    if not pages:
        raise DataError(f"{source} holds no page images ({', '.join(images.IMAGE_SUFFIXES)})")
    yield from _attach_ocr(files, pages, watch)
    for page in pages.values():
        watch(page.image)
        yield page


def _attach_ocr(files: Iterable[Path], pages: dict[Path, PageFiles], watch: Watch) -> Iterator[LeftOut]:
    index = ImageIndex(pages)
    for file in files:
        if file.suffix.lower() == ".pdf":
            yield LeftOut(str(file), "PDFs are not read. Save their pages as pictures", malformed=False)
        elif file.suffix.lower() in _OCR_SUFFIXES:
            watch(file)
            found = index.nearest(Path(file.stem).stem if images.is_image(Path(file.stem)) else file.stem, file)
            if len(found) == 1:
                pages[found[0]].ocr.append(file)
            else:  # without a picture it is not malformed: it may be a README
                reason = f"it fits both {found[0]} and {found[1]}" if found else "no image of this name"
                yield LeftOut(str(file), reason, malformed=bool(found))


def read_page(files: PageFiles, ocr_language: str) -> Page:
    ocr = _read_ocr(files.ocr)
    image = images.open_image(files.image, ocr.size if ocr else None)
    ocr = ocr or tesseract.recognise(image, ocr_language, files.image)
    if len(ocr.regions) > MAX_REGIONS:
        raise BadRow(f"{len(ocr.regions):,} regions is over the limit of {MAX_REGIONS:,}")
    boxes, mended = mended_boxes(ocr.regions, ocr.size or image.size)
    scale = np.tile(np.divide(image.size, ocr.size or image.size), 2)
    notes = [*ocr.notes, *([f"{mended} box(es) were inverted or off the page, and are mended"] if mended else [])]
    if image.info["pages"] > 1:
        notes.append("only the first of the image's pages is read")
    return Page(image, ocr.regions, boxes * scale, scale, mended, notes)


def _read_ocr(paths: list[Path]) -> Ocr | None:
    found, key_fields, unknown = {}, None, []
    for path in paths:
        opening = [line.strip() for _, line in itertools.islice(read_lines(path), 30) if line.strip()] or [""]
        if path.suffix.lower() == ".json" or opening[0].startswith(("{", "[[", "[{")):
            if sroie.is_key_fields(content := read_json_file(path)):
                key_fields = content
            else:
                found[path] = from_json(content)
        elif header := tables.find_header(path, tesseract.is_header):
            found[path] = tesseract.parse(itertools.islice(read_lines(path), header[0], None), *header[1:], path)
        elif any(map(sroie.is_row, opening)):
            found[path] = sroie.read_lines(path)
        else:
            unknown.append(path)
    if not found:
        if unknown:
            raise DataError(
                f"{unknown[0]}:1: neither JSON, Tesseract's TSV, nor rows of eight corner numbers and a text"
            )
        if key_fields:
            raise BadRow("it has key fields, but no file with its lines of text")
        return None
    labelled = [path for path, ocr in found.items() if any(region.label for region in ocr.regions)]
    if len(chosen := labelled or list(found)) > 1 and found[chosen[0]] != found[chosen[1]]:
        raise BadRow(f"both {chosen[0]} and {chosen[1]} hold its regions. Remove one")
    if key_fields:
        sroie.apply_key_fields(found[chosen[0]], key_fields)
    return found[chosen[0]]
