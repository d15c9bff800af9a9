"""Prepared data, made once and made again when any file that it came from changes."""

import errno
import hashlib
import json
import os
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trainyard import atomic_files
from trainyard.cache_root import cache_root
from trainyard.errors import UserError

_INPUTS = "inputs.jsonl"
_CONTENTS = ".contents.json"
_ABANDONED_SECONDS = 7 * 24 * 3600
Watch = Callable[[Path], None]
Signature = list[int] | None


def ignore(_path: Path) -> None:
    """A `Watch` for reading files a second time."""


def cached(
    cache_dir: str | None,
    name: str,
    settings: Mapping[str, Any],
    build: Callable[[Path, Watch], None],
    is_whole: Callable[[Path], bool] = Path.is_dir,
) -> Path:
    """The folder that `build(folder, watch)` filled. It must `watch` each file and folder before it looks at it.

    Entries never change once they have their name, so runs can share a cache and need no lock.
    """
    return find_entry(cache_dir, name, settings, is_whole) or make_entry(cache_dir, name, settings, build)


def find_entry(
    cache_dir: str | None, name: str, settings: Mapping[str, Any], is_whole: Callable[[Path], bool]
) -> Path | None:
    """An entry that is no longer whole, as after a scratch file system's purge, is passed over."""
    root = cache_root(cache_dir)
    with writing_to_cache(root):
        for entry in root.glob(f"{_key(name, settings)}-*"):
            if _has_its_files(entry) and is_whole(entry) and _is_current(entry):
                return entry
    return None


def make_entry(
    cache_dir: str | None, name: str, settings: Mapping[str, Any], build: Callable[[Path, Watch], None]
) -> Path:
    root = cache_root(cache_dir)
    key = _key(name, settings)
    draft = root / f".{key}-{uuid.uuid4().hex}.partial"
    with writing_to_cache(root):
        draft.mkdir(parents=True)
    _remove_abandoned_drafts(root)
    try:
        with (draft / _INPUTS).open("w") as inputs:
            build(draft, lambda path: _note(inputs, path))
        (draft / _CONTENTS).write_text(json.dumps(sorted(path.name for path in draft.iterdir())))
        for path in draft.iterdir():
            atomic_files.flush_to_disk(path)
        entry = root / f"{key}-{uuid.uuid4().hex[:8]}"
        atomic_files.publish_folder(draft, entry)
        return entry
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def shard_folder(cache_dir: str | None, name: str, settings: Mapping[str, Any]) -> Path:
    """Where the shards that are made with these settings lie. Entries hold copies, so it may be deleted.

    It is hidden, so that no reader takes the shards for data when the cache lies in a folder of `--train_data`.
    """
    return cache_root(cache_dir) / ".shards" / _key(name, settings)


@contextmanager
def scratch_folder(shards: Path) -> Iterator[Path]:
    """A private folder beside a `shard_folder`, which every rank therefore sees."""
    with writing_to_cache(shards.parent):
        shards.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".", suffix=".partial", dir=shards.parent))
    _remove_abandoned_drafts(shards.parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing_to_cache(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # a full disk has a message of its own
        raise UserError(f"the cache {root} cannot be written: {error.strerror}. Choose another --cache_dir") from None


def _key(name: str, settings: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{name}-{digest[:16]}"


def file_signature(path: str | Path, follows_folders: bool = True) -> Signature:
    """What changes when the file does, or None if there is no such file. A folder's changes when it gains a file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs for every clip)
    except (OSError, ValueError):
        return None
    if not follows_folders and stat.S_ISDIR(status.st_mode):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _note(inputs: TextIO, path: Path) -> None:
    inputs.write(json.dumps([str(path), file_signature(path)]) + "\n")


def _has_its_files(entry: Path) -> bool:
    try:
        return all((entry / name).exists() for name in json.loads((entry / _CONTENTS).read_text()))
    except FileNotFoundError:
        return True  # older entries have no list
    except (OSError, ValueError):
        return False


def _is_current(entry: Path) -> bool:
    try:
        with (entry / _INPUTS).open() as inputs:
            return all(file_signature(path) == signature for path, signature in map(json.loads, inputs))
    except (OSError, ValueError):
        return False


def _remove_abandoned_drafts(root: Path) -> None:
    for draft in root.glob(".*.partial"):
        try:
            age_seconds = time.time() - draft.stat().st_mtime
        except OSError:
            continue  # its run has just finished
        if age_seconds > _ABANDONED_SECONDS:
            shutil.rmtree(draft, ignore_errors=True)
