"""Runs a script over the pictures of `--input`, and writes a JSON and an overlay for each."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from data_prep.rows import BadRow
from trainyard import durable
from trainyard.errors import UserError
from trainyard.outputs import check_free, writing

OVERLAY_ENDING = "_overlay.png"


def result_files(pictures: Sequence[Path], source: Path, output: str, overwrite: bool) -> dict[Path, Path]:
    """Each picture's JSON. `output` is a folder, or for one picture a `.json` file."""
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
        names = {picture: picture.relative_to(source if source.is_dir() else source.parent) for picture in pictures}
        uses = Counter(name.with_suffix("") for name in names.values())
        unique = {
            picture: name if uses[name.with_suffix("")] > 1 else name.with_suffix("") for picture, name in names.items()
        }
        files = {picture: target / f"{name}.json" for picture, name in unique.items()}
    for file in files.values():
        check_free(file, overwrite)
        check_free(_overlay_of(file), overwrite)
    return files


def _overlay_of(file: Path) -> Path:
    return file.with_name(file.stem + OVERLAY_ENDING)


def write_results(files: dict[Path, Path], process: Callable[[Path], tuple[dict[str, Any], Image.Image]]) -> None:
    """A bad picture does not cost the others their results."""
    failures = 0
    for picture, file in files.items():
        try:
            content, overlay = process(picture)
        except (BadRow, UserError) as error:
            failures += 1
            print(f"error: {error}" if str(picture) in str(error) else f"error: {picture}: {error}", file=sys.stderr)
            continue
        with writing(_overlay_of(file)) as draft:
            overlay.save(draft, "PNG")
        with writing(file) as draft:
            durable.write_json(
                draft, {"image": str(picture), "width": overlay.width, "height": overlay.height, **content}
            )
        print(f"Wrote {file} and {_overlay_of(file).name}")
    if failures:
        raise UserError(f"{failures} of {len(files)} picture(s) could not be read")
