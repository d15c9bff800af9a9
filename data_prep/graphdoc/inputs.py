"""The pages that label_documents.py reads, and the file that each one's result goes to."""

from pathlib import Path

from data_prep.cache import ignore
from data_prep.data_warnings import logging_warnings, warn
from data_prep.graphdoc.pages import PageFiles
from data_prep.graphdoc.pairing import find_pages
from data_prep.pictures.results import Result, result_files
from data_prep.rows import LeftOut
from trainyard.errors import UserError
from trainyard.outputs import stamp_of


def find_input_pages(input_path: Path, ocr_file: Path | None) -> list[PageFiles]:
    pages = []
    with logging_warnings():
        for found in find_pages(input_path, ignore, ocr_file=ocr_file):
            if isinstance(found, LeftOut) and found.malformed:  # Its page would be read by Tesseract instead.
                raise UserError(f"{found.place}: {found.reason}. Mend this file, or move it out of --input")
            if isinstance(found, LeftOut):
                warn(found.place, found.reason)
            else:
                pages.append(found)
    return pages


def _ocr_files_of(page: PageFiles) -> set[Path]:
    return {Path(file).resolve() for file in (*page.ocr, *(row.file for row in page.listed)) if file}


def plan_results(pages: list[PageFiles], input_path: Path, output: str) -> dict[str, Result]:
    """Gives the result of each page, by the page's name. Page 2 of `a.pdf` has `a_page2.json`."""
    documents = list(dict.fromkeys(page.image for page in pages))
    by_document = result_files(documents, input_path, output)
    name_by_file: dict[Path, str] = {}
    results = {}
    for page in pages:
        file = by_document.get(page.image)
        if file is None:  # an earlier overlay
            continue
        if page.number:
            file = file.with_stem(f"{file.stem}_page{page.number}")
        if file in name_by_file:
            raise UserError(f"{name_by_file[file]} and {page.name} would both be written to {file}. Rename one")
        name_by_file[file] = page.name
        # Below --input, a page's own result passes for its OCR once it is written.
        results[page.name] = Result(file, stamp_of([page.image, *sorted(_ocr_files_of(page) - {file.resolve()})]))
    return results


def check_spares_ocr(results: dict[str, Result], pages: list[PageFiles]) -> None:
    ocr_files = {file for page in pages for file in _ocr_files_of(page)}
    for result in results.values():
        if result.file.resolve() in ocr_files:
            raise UserError(f"{result.file} is read as OCR, and would be overwritten. Choose an --output elsewhere")
