"""Runs a script over the pictures of `--input`, and writes a JSON and an overlay for each."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from data_prep.data_warnings import logging_warnings
from data_prep.rows import BadRow
from trainyard import durable
from trainyard.errors import UserError
from trainyard.outputs import check_free, writing

OVERLAY_ENDING = "_overlay.png"
Name = TypeVar("Name", Path, str)


def result_files(pictures: Sequence[Path], source: Path, output: str, overwrite: bool) -> dict[Path, Path]:
    """Gives each picture's JSON file. `output` is a folder, or for one picture a `.json` file."""
    target = Path(output).expanduser()
    if source.is_dir():
        pictures = [picture for picture in pictures if not picture.name.endswith(OVERLAY_ENDING)]
    if not pictures:
        raise UserError(f"--input: {source} holds no pictures")
    if target.suffix.lower() == ".json" and len(pictures) == 1:
        files = {pictures[0]: target}
    elif target.suffix.lower() in (".json", ".png", ".jpg") or target.is_file():
        raise UserError("--output must be a folder, or for one picture a .json file")
    else:
        files = _files_in(target, pictures, source if source.is_dir() else source.parent)
    for file in files.values():
        check_result_is_free(file, overwrite)
    return files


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


def check_result_is_free(file: Path, overwrite: bool) -> None:
    check_free(file, overwrite)
    check_free(_overlay_of(file), overwrite)


def _overlay_of(file: Path) -> Path:
    return file.with_name(file.stem + OVERLAY_ENDING)


def write_results(files: Mapping[Name, Path], process: Callable[[Name], tuple[dict[str, Any], Image.Image]]) -> None:
    """Writes what `process` gives for each picture. A bad picture does not cost the others their results."""
    failures = 0
    with logging_warnings():
        for picture, file in files.items():
            try:
                content, overlay = process(picture)
            except (BadRow, UserError) as error:
                failures += 1
                message = str(error) if str(picture) in str(error) else f"{picture}: {error}"
                print(f"error: {message}", file=sys.stderr)
                continue
            result = {"image": str(picture), "width": overlay.width, "height": overlay.height, **content}
            with writing(_overlay_of(file)) as draft:
                overlay.save(draft, "PNG")
            with writing(file) as draft:
                durable.write_json(draft, result)
            print(f"Wrote {file} and {_overlay_of(file).name}")
    if failures:
        raise UserError(f"{failures} of {len(files)} picture(s) could not be read")
