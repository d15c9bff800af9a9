"""Writes that leave the old state or the new one, whenever the process is killed."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_LONGEST_NAME_BYTES = 200  # File systems allow 255, and the rest is for what we add.


def shortened(name: str) -> str:
    """A file name with room for a prefix and a suffix. Names that differ stay different."""
    encoded = os.fsencode(name)
    if len(encoded) <= _LONGEST_NAME_BYTES:
        return name
    digest = hashlib.sha256(encoded).hexdigest()[:8]
    return f"{encoded[: _LONGEST_NAME_BYTES - len(digest) - 1].decode(errors='ignore')}_{digest}"


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(path: Path, draft_folder: Path | None = None) -> Iterator[Path]:
    """Yields a draft that replaces `path` if the block succeeds. A kill leaves it in `draft_folder`, or beside it."""
    draft = (draft_folder or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as draft:
        # File names that are not UTF-8 reach reports as lone surrogates.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_object(path: Path) -> dict[str, Any]:
    """What `write_json` wrote, or nothing if the file is missing or holds no JSON object."""
    with suppress(OSError, ValueError):
        content = json.loads(path.read_text(encoding="utf-8"))
        return content if isinstance(content, dict) else {}
    return {}


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{shortened(folder.name)}.partial")


def remove_folder(folder: Path) -> None:
    """Takes the name away first, so that a half-deleted folder never passes for a whole one."""
    doomed = folder.with_name(f".{shortened(folder.name)}.removed.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def set_aside(path: Path) -> Path:
    """Frees a name without deleting anything."""
    target = path
    while target.exists():
        target = target.with_name(f"unused-{shortened(target.name)}")
    return path.rename(target)


def publish_folder(draft: Path, folder: Path) -> None:
    """Gives a draft, whose files are on disk, its real name."""
    flush_to_disk(draft)
    if folder.exists():
        remove_folder(folder)
    draft.rename(folder)
    flush_to_disk(folder.parent)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty draft that replaces `folder` if the block succeeds."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            flush_to_disk(path)
        publish_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(parent: Path) -> None:
    """Clears what killed writers left behind. Only for the owner of `parent`."""
    for draft in parent.glob(".*.partial"):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)
