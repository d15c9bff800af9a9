"""Walks through users' data folders, and reports what lies in them unused or should not be trained on."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_prep.cache import Watch
from data_prep.data_warnings import warn
from trainyard import run_folder
from trainyard.errors import DataError

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|citation)(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*", re.IGNORECASE | re.DOTALL
)
_FOR_TESTING = re.compile(
    r"(?<![a-z])(test|testing|valid|validation|val|dev|eval|evaluation)(set|data)?(?![a-z])", re.IGNORECASE
)


def walk(root: Path, watch: Watch) -> Iterator[tuple[Path, list[str]]]:
    """In sorted order, without hidden files and run folders, and through each linked folder once."""
    visited = set()

    def fail(error: OSError) -> None:
        raise DataError(f"{error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(root, followlinks=True, onerror=fail):
        folder = Path(parent)
        is_run_folder = run_folder.RECORD in names and run_folder.LOGS in folders
        if is_run_folder or folder.resolve() in visited:
            folders.clear()
            continue
        visited.add(folder.resolve())
        watch(folder)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield folder, sorted(name for name in names if not name.startswith("."))


def files_below(root: Path, watch: Watch) -> Iterator[Path]:
    return (folder / name for folder, names in walk(root, watch) for name in names)


def is_paperwork(file: Path) -> bool:
    return bool(_PAPERWORK.fullmatch(file.name))


def warn_of_unused_files(found: Iterable[Path], used: Iterable[Path], why: str = "") -> None:
    """Reports the `found` files that are not among the `used`, grouped by suffix.

    A file that has its own entry under `left_out` counts as used. A README, a licence and the like are no data.
    """
    # Unlike `Path.resolve`, this asks the file system nothing, which matters with a million clips.
    used_paths = {os.path.abspath(file) for file in used}  # noqa: PTH100
    for file in found:
        if os.path.abspath(file) in used_paths or is_paperwork(file):  # noqa: PTH100
            continue
        kind = f"{file.suffix.lower()} file" if file.suffix else "file"
        warn(file, f"this {kind} is not used" + (f": {why}" if why else ""))


def names_test_data(name: str) -> bool:
    """Whether a word such as `test`, `valid` or `dev` is part of the name."""
    return bool(_FOR_TESTING.search(name))


def warn_of_test_splits(root: Path, trained_on: Iterable[Path]) -> None:
    """Reports each folder or file below `root`, a folder of `--train_data`, whose name marks it as test data."""
    suspects: dict[Path, None] = {}
    for file in trained_on:
        if not file.is_relative_to(root):
            continue
        parts = file.relative_to(root).parts
        for depth, part in enumerate(parts, 1):
            if names_test_data(part):
                suspects[root.joinpath(*parts[:depth])] = None
                break
    for suspect in suspects:
        warn(
            suspect,
            "its name marks it as test or validation data, but it lies below --train_data and is trained on. "
            "Give --train_data the training part alone, and give this to --eval_data",
        )
