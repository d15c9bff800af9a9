"""The files that a script writes for the user, outside a run folder. A long job writes as it goes, and resumes."""

import fcntl
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from trainyard import atomic_files
from trainyard.errors import UserError
from trainyard.fingerprints import fingerprint_files

_PROGRESS_VERSION = 1


def check_free(path: Path, overwrite: bool, flag: str = "--output") -> None:
    """Call it before the work. It writes nothing."""
    with explained(path):
        if path.is_dir() or ((path.exists() or path.is_symlink()) and not overwrite):
            raise UserError(f"{path} exists. Choose another {flag}, or add --overwrite true")
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise UserError(f"{path} cannot be written: {folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"{path} cannot be written: {folder} is read-only")


@contextmanager
def writing(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yields a draft, whose suffix says nothing about the format. Without `overwrite`, it replaces no file."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            atomic_files.flush_to_disk(draft)
            if overwrite:
                draft.replace(path)
            else:
                _publish_as_new(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def _publish_as_new(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # Unlike a rename, this fails if the name is taken.
    except OSError:
        if os.path.lexists(path):
            raise UserError(f"{path} has appeared meanwhile. Move it away, and run the same command again") from None
        draft.rename(path)  # The file system has no hard links.


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror or error}") from None


@contextmanager
def locked(path: Path, output: Path) -> Iterator[BinaryIO]:
    """Opens `path` to read and append, for one command at a time. It is removed if it is left empty."""
    with ExitStack() as stack:
        with explained(output):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
        if not _takes_lock(file):
            raise UserError(f"another command is writing {output}")
        try:
            yield file
        finally:
            if not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


def _takes_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems have no locks.
        return True
    return os.fstat(file.fileno()).st_nlink > 0  # Its last holder may just have removed it.


class Progress:
    """What a job has done so far: results that it keeps with `add`, and files that it makes with `writing`."""

    def __init__(self, file: BinaryIO, folder: Path, results: dict[str, Any], overwrite: bool) -> None:
        self._file = file
        self._folder = folder
        self._overwrite = overwrite
        self.results = results

    def add(self, results: Mapping[str, Any]) -> None:
        """After a kill, either all of these JSON values are there or none."""
        with explained(self._folder):
            _append(self._file, results)
        self.results.update(results)

    def has_written(self, path: Path, made_from: str = "") -> bool:
        """Whether the job has made this file, from the same input. The user may have corrected it since."""
        entry = self.results.get(self._key(path))
        if entry is None or entry["made_from"] != made_from or not path.is_file():
            return False
        return entry["draft"] is None or entry["draft"] == fingerprint_files([path])

    def check_free(self, path: Path, made_from: str = "") -> None:
        if not self.has_written(path, made_from):
            check_free(path, self._overwrite)

    @contextmanager
    def writing(self, path: Path, made_from: str = "") -> Iterator[Path]:
        """As the function `writing`. A file that the job has made already stays as it is."""
        if self.has_written(path, made_from):
            with writing(unused := path.with_name(f".{uuid.uuid4().hex}.partial")) as draft:
                yield draft
            unused.unlink()
            return
        with writing(path, self._overwrite) as draft:
            yield draft
            # A kill may come between the file and its entry. The content then tells whose file it is.
            self.add({self._key(path): {"made_from": made_from, "draft": fingerprint_files([draft])}})
        self.add({self._key(path): {"made_from": made_from, "draft": None}})

    def _key(self, path: Path) -> str:
        return os.path.relpath(path, self._folder)


@contextmanager
def resuming(output: Path, job: Mapping[str, Any], overwrite: bool, *, is_folder: bool = False) -> Iterator[Progress]:
    """Keeps a job's progress in a hidden file, beside the output or in it, until the block succeeds.

    `job` holds all that decides the results, as JSON values under the names by which the user knows them.
    Another job's progress is refused, or with `overwrite` dropped.
    """
    path = output / ".progress" if is_folder else output.with_name(f".{output.name}.progress")
    header = json.loads(json.dumps({"format_version": _PROGRESS_VERSION, **job}))
    with locked(path, output) as file:
        with explained(output):
            earlier, *entries = _whole_lines(file) or [header]
            changed = [name for name in {**earlier, **header} if earlier.get(name) != header.get(name)]
            if changed and entries and not overwrite:
                raise UserError(
                    f"{output} was begun by a command that differs in {', '.join(changed)}. Run that command again "
                    "to finish it, choose another --output, or add --overwrite true to start anew"
                )
            if changed or not entries:
                entries = []
                file.truncate(0)
                _append(file, header)
        results = {key: value for entry in entries for key, value in entry.items()}
        try:
            yield Progress(file, path.parent, results, overwrite)
            results.clear()
        finally:
            if not results:
                file.truncate(0)


def _append(file: BinaryIO, entry: Mapping[str, Any]) -> None:
    rest = json.dumps(entry).encode() + b"\n"
    while rest:  # A disk that is nearly full takes only a part.
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())


def _whole_lines(file: BinaryIO) -> list[dict[str, Any]]:
    """Cuts off what a kill has left of the last line."""
    entries = []
    length = 0
    file.seek(0)
    *lines, _ = file.read().split(b"\n")
    with suppress(ValueError, TypeError):
        for line in lines:
            entries.append(dict(json.loads(line)))
            length += len(line) + 1
    file.truncate(length)
    return entries


def stamp_of(files: Iterable[Path]) -> str:
    """A `made_from` that changes when one of the files does, without reading them."""
    states = [file.stat() for file in files if file.exists()]
    return " ".join(f"{state.st_size}:{state.st_mtime_ns}:{state.st_ctime_ns}" for state in states)
