"""The ways to ask a run to save and stop."""

import atexit
import os
import signal
import time
from pathlib import Path
from types import FrameType

import psutil

from training.launcher import under_launcher
from trainyard.signals import STOP_SIGNALS, ignore_stop_signals

REASONS = ("", "the end of the launcher", "--max_minutes", "the STOP file", "SIGINT", "SIGTERM", "SIGUSR1")


class StopRequests:
    """This rank's view. The loop takes the highest `pending` over all ranks, so that they stop together."""

    def __init__(self) -> None:
        self.stop_file: Path | None = None
        self._signal = ""
        self._deadline = float("inf")
        self._started = time.monotonic()
        self._launcher = os.getppid() if under_launcher() else None
        self._supervisor = _supervisor()
        for number in STOP_SIGNALS:
            signal.signal(number, self._remember)
        atexit.register(ignore_stop_signals)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the `trainyard` command starts us with them blocked

    def _remember(self, number: int, _frame: FrameType | None) -> None:
        self._signal = signal.Signals(number).name
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

    def limit_minutes(self, minutes: float | None) -> None:
        if minutes is not None:
            self._deadline = self._started + 60 * minutes

    def pending(self) -> int:
        """An index into REASONS; 0 while nobody asks."""
        if self._signal:
            return REASONS.index(self._signal)
        if self.stop_file and self.stop_file.exists():
            return REASONS.index("the STOP file")
        if time.monotonic() >= self._deadline:
            return REASONS.index("--max_minutes")
        # Orphans would train on unseen, and keep the folder locked against the next launch.
        if (self._launcher and os.getppid() != self._launcher) or (self._supervisor and not _lives(self._supervisor)):
            return REASONS.index("the end of the launcher")
        return 0

    def honoured(self) -> None:
        if self.stop_file:
            self.stop_file.unlink(missing_ok=True)


def _supervisor() -> psutil.Process | None:
    """The `trainyard` command, if it started this run."""
    wanted = os.environ.get("TRAINYARD_SUPERVISOR")
    return (
        next((parent for parent in psutil.Process().parents() if str(parent.pid) == wanted), None) if wanted else None
    )


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
