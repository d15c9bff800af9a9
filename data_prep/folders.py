"""Walks through users' data folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from data_prep.cache import Watch
from trainyard import run_folder
from trainyard.errors import DataError


def walk(root: Path, watch: Watch) -> Iterator[tuple[Path, list[str]]]:
    """In sorted order, without hidden files and run folders, and through each linked folder once."""
    visited = set()

    def fail(error: OSError) -> None:
        raise DataError(f"{error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(root, followlinks=True, onerror=fail):
        folder = Path(parent)
        if folder.resolve() in visited or (run_folder.RECORD in names and run_folder.LOGS in folders):
            folders.clear()
            continue
        visited.add(folder.resolve())
        watch(folder)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield folder, sorted(name for name in names if not name.startswith("."))


def files_below(root: Path, watch: Watch) -> Iterator[Path]:
    return (folder / name for folder, names in walk(root, watch) for name in names)
