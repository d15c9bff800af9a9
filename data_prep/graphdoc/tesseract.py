"""Tesseract's TSV, from a file or from the program itself."""

import itertools
import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from data_prep import images, tables
from data_prep.graphdoc.regions import Ocr, Region, as_box, joined
from data_prep.label_files import stated_size
from data_prep.rows import BadRow
from trainyard.errors import DataError, UserError

_NUMBERS = ("level", "page_num", "block_num", "par_num", "line_num", "left", "top", "width", "height")
_PAGE_LEVEL, _WORD_LEVEL = 1, 5
_WIDEST_GAP = 1.2  # in line heights; a wider one parts two fields of a form
_SECONDS_PER_PAGE = 600


def is_header(names: list[str]) -> bool:
    return {*_NUMBERS, "text"} <= set(names)


def parse(lines: Iterable[tuple[int, str]], separator: str, names: list[str], source: Path) -> Ocr:
    """`lines` are those below the header. Regions are lines of text, cut at wide gaps."""
    ocr = Ocr([])
    by_line: dict[tuple[float, ...], list[Region]] = {}
    for number, line in lines:
        if not line.strip(f"{separator} "):
            continue
        # Tesseract quotes nothing, so a quote in its own files is text.
        cells = line.split("\t") if separator == "\t" and line[0] != '"' else tables.split_cells(line, separator)
        row = dict(zip(names, cells, strict=False))
        try:
            level, page, *line_key, left, top, width, height = (float(row[name]) for name in _NUMBERS)
            box = as_box([left, top, left + width, top + height])
        except (KeyError, ValueError, BadRow):
            raise DataError(f"{source}:{number}: expected a number for each of {', '.join(_NUMBERS)}") from None
        if any(cell.strip() for cell in cells[len(names) :]):
            raise DataError(f"{source}:{number}: more cells than the header has")
        if level == _PAGE_LEVEL and ocr.size:
            ocr.notes.append("only the first of its pages is read")
            break
        if level == _PAGE_LEVEL:
            ocr.size = stated_size(width, height)
        elif level == _WORD_LEVEL and (text := " ".join(row.get("text", "").split())):
            by_line.setdefault((page, *line_key), []).append(Region(text, box))
    for words in by_line.values():
        widest = _WIDEST_GAP * max(word.box[3] - word.box[1] for word in words)
        gaps = (max(b.box[0] - a.box[2], a.box[0] - b.box[2]) for a, b in itertools.pairwise(words))
        cuts = [0, *(index for index, gap in enumerate(gaps, 1) if gap > widest), len(words)]
        ocr.regions += (joined(words[start:stop]) for start, stop in itertools.pairwise(cuts))
    return ocr


def is_installed() -> bool:
    return shutil.which("tesseract") is not None


def check_language(language: str) -> None:
    if language != "eng" and is_installed():
        known = subprocess.run(["tesseract", "--list-langs"], capture_output=True, text=True).stdout.splitlines()[1:]
        if not set(language.split("+")) <= set(known):
            raise UserError(f"--ocr_language {language}: Tesseract only has {', '.join(known)}")


def recognise(image: Image.Image, language: str, source: Path) -> Ocr:
    if not is_installed():
        raise BadRow("there is no OCR file of its name, and Tesseract is not installed to read it")
    command = ["tesseract", "stdin", "stdout", "-l", language, "--psm", "11", "tsv"]
    environment = {**os.environ, "OMP_THREAD_LIMIT": "1"}  # pages run side by side instead
    try:
        done = subprocess.run(
            command, input=images.encode(image), capture_output=True, env=environment, timeout=_SECONDS_PER_PAGE
        )
    except subprocess.TimeoutExpired:
        raise BadRow(f"Tesseract did not finish it in {_SECONDS_PER_PAGE} seconds") from None
    if done.returncode:
        raise BadRow(f"Tesseract failed: {' '.join(done.stderr.decode(errors='replace').split())[-300:]}")
    header, *lines = done.stdout.decode(errors="replace").split("\n")
    return parse(enumerate(lines, 2), "\t", header.split("\t"), source)
