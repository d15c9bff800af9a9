"""Runs the launcher deaf to stop signals, and passes them to its workers.

A launcher that hears SIGTERM kills its workers after 5 or 30 seconds, saved or not, and SIGUSR1 kills the launcher
itself. The workers inherit the blocked signals, and unblock them once they can act on them.
"""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from trainyard import atomic_files, run_folder
from trainyard.errors import death_message
from trainyard.signals import STOP_SIGNALS, ignore_stop_signals, stop_signals_blocked

SUPERVISOR_PID = "TRAINYARD_SUPERVISOR_PID"
FOLDER_NOTE = "TRAINYARD_FOLDER_NOTE"  # names a file into which the workers write their run folder's path
WARNING_FILE = "TRAINYARD_WARNING_FILE"  # names a file whose appearance counts as SIGUSR1


def supervise(command: list[str], requeue_status: int) -> int:
    """The exit status: `requeue_status` if SIGUSR1 stopped the run, 0 after another clean end, else the launcher's."""
    with tempfile.NamedTemporaryFile(prefix="trainyard-") as note:
        exit_status = _run(command, {**os.environ, SUPERVISOR_PID: str(os.getpid()), FOLDER_NOTE: note.name})
        folder = os.fsdecode(note.read())
    if not folder:
        return exit_status
    path = Path(folder, run_folder.STATUS)
    status = atomic_files.read_object(path)
    # The stored ending decides. A rank that crashes on its way out, when all is saved, changes nothing.
    if exit_status == 0 or status.get("exit_status") == 0:
        return requeue_status if status.get("stopped_by") == "SIGUSR1" else 0
    if status.get("state") == "running":
        message = death_message(f"a rank on {socket.gethostname()}")
        with suppress(OSError):
            atomic_files.write_json(path, {**status, "state": "failed", "message": message})
    return exit_status


def _run(command: list[str], environment: dict[str, str]) -> int:
    received: list[int] = []
    warning_file = os.environ.get(WARNING_FILE)

    def remember(number: int, _frame: FrameType | None) -> None:
        received.append(number)

    for number in STOP_SIGNALS:
        signal.signal(number, remember)
    with stop_signals_blocked():
        launcher = subprocess.Popen(command, env=environment)
    while True:
        with suppress(subprocess.TimeoutExpired):
            status = launcher.wait(timeout=0.2)
            break
        if warning_file and signal.SIGUSR1 not in received and Path(warning_file).exists():
            received.append(signal.SIGUSR1)
        if received:  # again and again, since the workers may not exist yet
            with suppress(psutil.NoSuchProcess):
                for worker in psutil.Process(launcher.pid).children():
                    worker.send_signal(_passed_on(received))
    ignore_stop_signals()
    return status if status >= 0 else 128 - status


def _passed_on(received: list[int]) -> int:
    if received.count(signal.SIGINT) > 1:
        return signal.SIGKILL  # a second Ctrl-C does not wait for the save
    return signal.SIGUSR1 if signal.SIGUSR1 in received else signal.SIGTERM
