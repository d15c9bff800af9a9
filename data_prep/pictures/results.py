"""Runs a script over the pictures of `--input`, and writes a JSON and an overlay for each."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from data_prep.data_warnings import logging_warnings
from data_prep.rows import BadRow
from trainyard import atomic_files
from trainyard.errors import UserError
from trainyard.outputs import Progress, resuming

OVERLAY_ENDING = "_overlay.png"
Name = TypeVar("Name", Path, str)


@dataclass
class Result:
    file: Path
    made_from: str
    """The stamp of the picture, and of whatever else is read for it."""

    @property
    def overlay(self) -> Path:
        return self.file.with_name(self.file.stem + OVERLAY_ENDING)


def result_files(pictures: Sequence[Path], source: Path, output: str) -> dict[Path, Path]:
    """Gives each picture's JSON file. `output` is a folder, or for one picture a `.json` file."""
    target = Path(output).expanduser()
    if source.is_dir():
        pictures = [picture for picture in pictures if not picture.name.endswith(OVERLAY_ENDING)]
    if not pictures:
        raise UserError(f"--input: {source} holds no pictures")
    if target.suffix.lower() == ".json" and len(pictures) == 1:
        return {pictures[0]: target}
    if target.suffix.lower() in (".json", ".png", ".jpg") or target.is_file():
        raise UserError("--output must be a folder, or for one picture a .json file")
    return _files_in(target, pictures, source if source.is_dir() else source.parent)


def _files_in(target: Path, pictures: Sequence[Path], root: Path) -> dict[Path, Path]:
    """`a.png` gives `a.json`. Beside an `a.jpg`, it gives `a.png.json`."""
    uses = Counter(picture.with_suffix("") for picture in pictures)
    files = {}
    for picture in pictures:
        name = picture.relative_to(root) if picture.is_relative_to(root) else Path(picture.name)
        if uses[picture.with_suffix("")] == 1:
            name = name.with_suffix("")
        files[picture] = target / f"{name}.json"
    return files


def resuming_at(output: str, job: Mapping[str, Any], overwrite: bool) -> AbstractContextManager[Progress]:
    target = Path(output).expanduser()
    return resuming(target, job, overwrite, is_folder=target.suffix.lower() != ".json")


def still_to_do(results: Mapping[Name, Result], progress: Progress) -> dict[Name, Result]:
    """Leaves out what a job has written before it was stopped, and checks that the other names are free."""
    left = {name: result for name, result in results.items() if not progress.has_written(result.file, result.made_from)}
    for result in left.values():
        progress.check_free(result.file, result.made_from)
        progress.check_free(result.overlay, result.made_from)
    if len(left) < len(results):
        print(f"Going on: {len(results) - len(left)} of {len(results)} picture(s) are done")
    return left


def write_results(
    results: Mapping[Name, Result], process: Callable[[Name], tuple[dict[str, Any], Image.Image]], progress: Progress
) -> None:
    """Writes what `process` gives for each picture. A bad picture does not cost the others their results."""
    failures = 0
    with logging_warnings():
        for picture, result in results.items():
            try:
                content, overlay = process(picture)
            except (BadRow, UserError) as error:
                failures += 1
                message = str(error) if str(picture) in str(error) else f"{picture}: {error}"
                print(f"error: {message}", file=sys.stderr)
                continue
            with progress.writing(result.overlay, result.made_from) as draft:
                overlay.save(draft, "PNG")
            with progress.writing(result.file, result.made_from) as draft:
                atomic_files.write_json(
                    draft, {"image": str(picture), "width": overlay.width, "height": overlay.height, **content}
                )
            print(f"Wrote {result.file} and {result.overlay.name}")
    if failures:
        raise UserError(
            f"{failures} of {len(results)} picture(s) could not be read. Mend them, and run the same command again"
        )
