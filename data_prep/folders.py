"""Walks through users' data folders, and reports what lies in them unused."""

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
