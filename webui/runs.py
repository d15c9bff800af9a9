"""The runs in a folder, whoever started them. Their state is read from disk each time, so the server may restart."""

import errno
import hashlib
import itertools
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import psutil

from trainyard import atomic_files, run_folder
from trainyard.errors import UserError, death_message
from webui.launch import CPU, Launch, child_environment, masked, secret_values
from webui.run_monitor import CONSOLE, EXIT, LAUNCH

LIVE = ("starting", "running", "stopping")
_FORMAT_VERSION = 1
_ELSEWHERE = ".elsewhere"
_DEPTH = 3
_TAIL_BYTES = 2**16
_TAIL_LINES = 300
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[^\n]*\r(?!\n)")


def _changed_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


class Run:
    """One look at a run folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self._launched = atomic_files.read_object(folder / LAUNCH)
        # In this order, a run that ends in between is not taken for one that died.
        self._is_monitored = self._has_monitor()
        self._is_locked = self._has_lock()
        self.status = atomic_files.read_object(folder / run_folder.STATUS)
        self._record = atomic_files.read_object(folder / run_folder.RECORD)
        self._never_claimed = self._launched.get("claim_before", "") == self._record.get("launch_id")
        self.started_at = max(_changed_at(folder / name) for name in (LAUNCH, run_folder.LOCK))

    @cached_property
    def first_started_at(self) -> float:
        """`started_at` is the latest launch. The log goes on across launches, so its first line has the earliest."""
        with suppress(OSError, ValueError), (self.folder / run_folder.LOGS / "rank-0.log").open("rb") as log:
            return time.mktime(time.strptime(log.read(19).decode(), "%Y-%m-%d %H:%M:%S"))
        return self.started_at

    @property
    def models(self) -> list[str]:
        """The names of its `final/` and its checkpoints, newest first."""
        checkpoints = [f"checkpoint-{step}" for step in reversed(run_folder.checkpoint_steps(self.folder))]
        return [run_folder.FINAL, *checkpoints] if (self.folder / run_folder.FINAL).is_dir() else checkpoints

    def model_path(self, name: str | None) -> Path:
        if name not in self.models:
            raise UserError(f"{self.name} has no {name or 'model yet'}. Choose another model")
        return self.folder / (name or "")

    @property
    def trains_a_reward_model(self) -> bool:
        with suppress(OSError):
            return b"\nmethod: rm\n" in (self.folder / run_folder.CONFIG).read_bytes()
        return False

    @property
    def model_type(self) -> str:
        """As the exported config.json names it. The script does not tell which model a vocoder belongs to."""
        for name in (run_folder.EXPORT_KIT, run_folder.FINAL):
            config = atomic_files.read_object(self.folder / name / "config.json")
            if "model_type" in config:
                return str(config["model_type"])
        return ""

    def _has_monitor(self) -> bool:
        """By its id: another process may have its pid by now, and an earlier release's monitor has another name."""
        with suppress(psutil.Error, KeyError, TypeError, ValueError):
            return self._launched["id"] in psutil.Process(self._launched["pid"]).cmdline()
        return False

    def _has_lock(self) -> bool:
        try:
            with (self.folder / run_folder.LOCK).open("rb") as lock:
                os.lockf(lock.fileno(), os.F_TEST, 0)
        except OSError as error:
            if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # then the run's word is all there is
                return atomic_files.read_object(self.folder / run_folder.STATUS).get("state") == "running"
            return error.errno in (errno.EACCES, errno.EAGAIN) and not error.filename
        return False

    @cached_property
    def launch(self) -> Launch | None:
        with suppress(KeyError, TypeError):
            return Launch(**self._launched["launch"])
        return None

    @property
    def script(self) -> str:
        return str(self._record.get("script") or (self.launch.script if self.launch else ""))

    @property
    def secret_names(self) -> list[str]:
        return self._launched.get("secret_names", [])

    @cached_property
    def state(self) -> str:
        if self._is_monitored or self._is_locked:
            if (self.folder / run_folder.STOP).exists():
                return "stopping"
            return "starting" if self._never_claimed and not self._is_locked else "running"
        said = self.status.get("state")
        return said if said in ("finished", "stopped") and not self._never_claimed else "failed"

    @property
    def message(self) -> str:
        if self.state in LIVE:
            return ""
        if self.state == "failed" and (self.folder / run_folder.STOP).exists() and not self.status.get("message"):
            return "it was ended before it could save. Resume goes on from its last checkpoint"
        if self._never_claimed:
            return self._cause_of_failed_launch()
        message = self.status.get("message")
        if message:
            return masked(str(message), secret_values(os.environ))
        return death_message("the run") if self.state == "failed" else ""

    def _cause_of_failed_launch(self) -> str:
        exit_status = atomic_files.read_object(self.folder / EXIT).get("exit_status")
        if not exit_status:
            return death_message("the launch")
        lines = self.log().splitlines() or [""]
        errors = [line for line in lines if line.startswith("error: ")]
        cause = errors[-1] if errors else lines[-1]
        return f"exit status {exit_status}: {shortened(cause, 500)}"

    def log(self) -> str:
        """Its end. The launcher's copy has all ranks, but is stale once the run is resumed from a terminal."""
        is_ours = self._is_monitored or self._never_claimed or _changed_at(self.folder / EXIT) > self.started_at
        path = self.folder / (CONSOLE if is_ours else Path(run_folder.LOGS, "rank-0.log"))
        is_inside = self.folder.resolve() in path.resolve().parents  # a link could lead to any file
        if not is_inside or not path.is_file():
            return ""
        with suppress(OSError), path.open("rb") as file:
            start = max(0, path.stat().st_size - _TAIL_BYTES)
            file.seek(start)
            lines = file.read(_TAIL_BYTES).decode(errors="replace").split("\n")
            if start and len(lines) > 2:
                del lines[0]  # its beginning is cut off
            plain = [_ESCAPES.sub("", line[-2000:]) for line in lines[-_TAIL_LINES:]]
            return masked("\n".join(plain), secret_values(os.environ))
        return ""

    def stop(self) -> None:
        """No signal is sent, so no other process can be hit."""
        if self.state not in LIVE:
            raise UserError(f"{self.name} is not running")
        (self.folder / run_folder.STOP).touch()

    def kill(self) -> None:
        """For a run that ignores `stop`. Only the processes below the page's own monitor are ever hit."""
        if self.state != "stopping":
            raise UserError(f"press Stop first, so that {self.name} can save")
        if not self._has_monitor():
            raise UserError(f"{self.name} was not started from this page. End it where it was started, or with scancel")
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._launched["pid"]).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def resuming(self, devices: list[str]) -> Launch:
        """`devices` are for a run from a terminal, of which only the number of processes is known."""
        processes = int(self.status.get("world_size") or 1)
        if devices != [CPU]:
            devices = devices[:processes]
            processes = len(devices)
        launch = self.launch or Launch(self.script, [], devices, processes)
        config = self.folder / run_folder.CONFIG
        if config.is_file():  # written once a launch has passed all its checks
            flags = ["--config", str(config), "--output_dir", str(self.folder)]
            return replace(launch, script=self.script, flags=flags)
        if not self.launch:
            raise UserError(f"{self.name} ended before it stored its options. Start it anew")
        return launch


class Runs:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self._starting = threading.Lock()

    def folders(self) -> dict[str, Path]:
        """By name: the path below the root, or the whole path of one that the page started elsewhere."""
        notes = self.root.glob(f"{_ELSEWHERE}/*.json")
        elsewhere = [Path(atomic_files.read_object(note).get("folder", "")) for note in notes]
        folders = [*_runs_below(self.root, _DEPTH), *filter(_is_run, elsewhere)]
        return {self.name_of(folder): folder for folder in folders}

    def name_of(self, folder: Path) -> str:
        name = str(folder.relative_to(self.root) if self.root in folder.parents else folder)
        return name.encode(errors="replace").decode()

    def all(self) -> list[Run]:
        runs = [Run(name, folder) for name, folder in self.folders().items()]
        return sorted(runs, key=lambda run: (run.state not in LIVE, -run.first_started_at))

    def digest(self) -> str:
        """Changes whenever the page would show something else."""
        watched = (run_folder.STATUS, run_folder.METRICS, CONSOLE, Path(run_folder.LOGS, "rank-0.log"))
        looks = [(run.name, run.state, [_changed_at(run.folder / name) for name in watched]) for run in self.all()]
        return hashlib.sha256(repr(looks).encode()).hexdigest()

    def named(self, name: str | None) -> Run:
        """The only way from what a browser sends to a path."""
        folder = self.folders().get(name or "")
        if folder is None:
            raise UserError("choose one of the runs in the list")
        return Run(name or "", folder)

    def new_folder(self, script: str) -> Path:
        stem = f"{script}-{time.strftime('%Y%m%d-%H%M%S')}"
        folder = self.root / stem
        counts = itertools.count(1)
        while folder.exists():
            folder = self.root / f"{stem}-{next(counts)}"
        return folder

    def start(self, launch: Launch, folder: Path, secrets: Mapping[str, str]) -> str:
        """Returns the run's name."""
        with self._starting:
            if Run("", folder).state in LIVE:
                raise UserError(f"{folder} is in use by a run. Stop it, or choose another --output_dir")
            try:
                self._start(launch, folder, secrets)
            except OSError as error:
                raise UserError(f"the run could not be started: {error}") from None
        return self.name_of(folder)

    def _start(self, launch: Launch, folder: Path, secrets: Mapping[str, str]) -> None:
        (folder / run_folder.LOGS).mkdir(parents=True, exist_ok=True)
        (folder / run_folder.STOP).unlink(missing_ok=True)
        launch_id = uuid.uuid4().hex
        claim = atomic_files.read_object(folder / run_folder.RECORD).get("launch_id")
        record = {
            "format_version": _FORMAT_VERSION,
            "id": launch_id,
            "launch": asdict(launch),
            "secret_names": [*secrets],
        }
        monitor = subprocess.Popen(
            [sys.executable, "-P", "-m", "webui.run_monitor", str(folder), launch_id, *secrets],
            cwd=launch.directory if Path(launch.directory).is_dir() else None,
            env=child_environment(launch.variables, secrets),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            atomic_files.write_json(folder / LAUNCH, {**record, "pid": monitor.pid, "claim_before": claim})
        finally:  # closing its input lets it begin, and waiting for it leaves no zombie
            threading.Thread(target=monitor.communicate, daemon=True).start()
        if folder not in self.folders().values():
            (self.root / _ELSEWHERE).mkdir(parents=True, exist_ok=True)
            note = self.root / _ELSEWHERE / f"{hashlib.sha256(bytes(folder)).hexdigest()[:16]}.json"
            atomic_files.write_json(note, {"folder": str(folder)})


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / run_folder.RECORD) or os.path.isfile(folder / LAUNCH)  # noqa: PTH113 (never raises)


def _runs_below(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
    elif depth:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.is_dir():
                    yield from _runs_below(Path(entry.path), depth - 1)
