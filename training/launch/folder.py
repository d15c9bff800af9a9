"""Owns a run folder: its lock, its record and `status.json`."""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainyard import atomic_files, run_folder
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
RECORD_VERSION = 1
_OVERWRITTEN = (
    run_folder.CONFIG,
    run_folder.STATUS,
    run_folder.DATA_REPORT,
    run_folder.METRICS,
    run_folder.RECORD,
    run_folder.EXPORT_KIT,
    run_folder.SELF_CHECK,
)


@dataclass
class Ending:
    """Why all ranks must leave now, without meeting again."""

    state: str
    message: str
    exit_status: int
    stopped_by: str | None = None
    is_stall: bool = False


def claim(path: Path, script: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Locks the folder until this process ends, however it ends. Returns its record and its last status."""
    record = atomic_files.read_object(path / run_folder.RECORD)
    if "run_id" not in record:
        taken = [name for name in _OVERWRITTEN if (path / name).exists()]
        if taken or run_folder.holds_training(path):
            raise UserError(
                f"{path} holds {taken[0] if taken else 'a model or checkpoints'} that no Trainyard run made. "
                "Choose another --output_dir"
            )
    try:
        (path / run_folder.LOGS).mkdir(parents=True, exist_ok=True)
        _lock(path)
    except OSError as error:
        raise UserError(f"--output_dir {path} cannot be written: {error.strerror}") from None

    record = atomic_files.read_object(path / run_folder.RECORD)  # the last holder of the lock may have changed it
    if record.get("format_version", 0) > RECORD_VERSION:
        raise UserError(f"{path} was made by a newer Trainyard: upgrade")
    if record.get("script", script) != script and run_folder.holds_training(path):
        raise UserError(f"{path} holds a run of {record['script']}. Choose another --output_dir")
    record = {"run_id": uuid.uuid4().hex, **record, "format_version": RECORD_VERSION, "script": script}
    record["launch_id"] = uuid.uuid4().hex
    atomic_files.remove_drafts(path)
    for stale in (path / run_folder.LOGS).glob(".ending-*"):
        stale.unlink()
    atomic_files.write_json(path / run_folder.RECORD, record)
    return record, atomic_files.read_object(path / run_folder.STATUS)


def _lock(path: Path) -> None:
    # A POSIX lock: it works over NFS, and loader workers do not inherit it. The descriptor stays open for good.
    descriptor = os.open(path / run_folder.LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(descriptor, 200).decode(errors="replace")
            raise UserError(
                f"another run is using {path} ({holder}). Stop it, or choose another --output_dir"
            ) from None
        logger.warning("%s has no file locks (%s): make sure that no other run uses it", path, error.strerror)
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


class Folder:
    """A claimed run folder. Every rank keeps the status up to date, so that any of them can report a failure."""

    def __init__(self, path: Path, record: dict[str, Any], last_status: dict[str, Any], is_main: bool) -> None:
        self.path = path
        self.record = record
        self._is_main = is_main
        self._guard = threading.RLock()
        self._ending_path = path / run_folder.LOGS / f".ending-{record['launch_id']}"
        self._ended = False
        self._descriptor: int | None = None
        blank = {"step": 0, "max_steps": None, "world_size": None, "zero_stage": None, "precision": None}
        state = "finished" if self.finished else "running"
        self.status: dict[str, Any] = {"state": state, **blank, **last_status}
        self.status.update(state=state, message="", stopped_by=None, seconds_left=None, exit_status=None)

    @property
    def finished(self) -> dict[str, Any] | None:
        """The course of the run that `final/` came from, unless that run was taken further."""
        return self.record.get("finished") if (self.path / run_folder.FINAL).is_dir() else None

    def is_visible(self) -> bool:
        """Whether this process sees the record that rank 0 wrote for this launch."""
        return atomic_files.read_object(self.path / run_folder.RECORD).get("launch_id") == self.record["launch_id"]

    def keep_track(self) -> None:
        """From now on, `moved_away` notices if the folder is moved or removed."""
        self._descriptor = os.open(self.path, os.O_RDONLY)

    def moved_away(self) -> Ending | None:
        """The ending of a run whose folder is no longer under its path."""
        if self._is_in_place():
            return None
        new_path = self._current_path()
        if new_path == self.path:
            return Ending("failed", f"{self.path} was removed while the run was using it", 1)
        message = f"{self.path} was moved while the run was using it. To go on, give --output_dir {new_path}"
        return Ending("failed", message, 1)

    def _is_in_place(self) -> bool:
        if self._descriptor is None:
            return True
        try:
            (self.path / run_folder.RECORD).stat()
        except FileNotFoundError:
            return False
        except OSError:
            pass  # a network file system may have a bad moment
        return True

    def _current_path(self) -> Path:
        """Where the folder is now, if Linux knows that."""
        with suppress(OSError):
            path = Path(f"/proc/self/fd/{self._descriptor}").readlink()
            if path.is_dir() and path != self.path.resolve():
                return path
        return self.path

    def update_record(self, **changes: Any) -> None:
        self.record.update(changes)
        if self._is_main:
            atomic_files.write_json(self.path / run_folder.RECORD, self.record)

    def update_status(self, **changes: Any) -> None:
        with self._guard:
            if not self._ended:
                self.status.update(changes)
                if self._is_main:
                    atomic_files.write_json(self.path / run_folder.STATUS, self.status)

    @property
    def clean_ending(self) -> Ending | None:
        """How the run has stopped or finished, once all its work is stored."""
        if self.status["exit_status"] != 0:
            return None
        return Ending(self.status["state"], self.status["message"], 0, self.status["stopped_by"])

    def read_ending(self) -> Ending | None:
        content = atomic_files.read_object(self._ending_path)
        return Ending(**content) if content else None

    def end(self, ending: Ending) -> Ending:
        """Tells the other ranks and `status.json`. The first rank to do so holds the cause, and that is returned."""
        with self._guard:
            with suppress(OSError), self._ending_path.open("x", encoding="utf-8") as file:
                json.dump(asdict(ending), file)
            ending = self.read_ending() or ending
            self._ended = True
            self.status.update(message=ending.message, stopped_by=ending.stopped_by, exit_status=ending.exit_status)
            if self.status["state"] != "finished":  # a refused launch does not undo a finished run
                self.status["state"] = ending.state
            status_path = (self.path if self._is_in_place() else self._current_path()) / run_folder.STATUS
            try:
                atomic_files.write_json(status_path, self.status)
            except OSError:
                if self._is_main:  # a full disk has no room for a new file, but the old one's block can be reused
                    with suppress(OSError), status_path.open("r+") as status:
                        json.dump(self.status, status)
                        status.truncate()
            return ending
