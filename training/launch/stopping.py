"""The ways to ask a run to save and stop."""

import atexit
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from training.launch.launcher import is_alive, supervisor, under_launcher
from trainyard.signals import STOP_SIGNALS, ignore_stop_signals

# Later ones win: a user's STOP must not pass for the signal that has a job queued again.
REASONS = ("", "the end of the launcher", "--max_minutes", "SIGINT", "SIGTERM", "SIGUSR1", "the STOP file")


class StopRequests:
    """This rank's view. The loop takes the highest `pending` over all ranks, so that they stop together."""

    def __init__(self) -> None:
        self.stop_file: Path | None = None
        self.on_signal: Callable[[], None] = lambda: None
        self._signal = ""
        self._deadline = float("inf")
        self._started = time.monotonic()
        self._launcher = os.getppid() if under_launcher() else None
        self._supervisor = supervisor()
        for number in STOP_SIGNALS:
            signal.signal(number, self._remember)
        atexit.register(ignore_stop_signals)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the `trainyard` command starts us with them blocked

    def _remember(self, number: int, _frame: FrameType | None) -> None:
        self._signal = signal.Signals(number).name
        self.on_signal()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

    def limit_minutes(self, minutes: float | None) -> None:
        if minutes is not None:
            self._deadline = self._started + 60 * minutes

    def pending(self) -> int:
        """An index into REASONS; 0 while nobody asks."""
        if self.stop_file and self.stop_file.exists():
            return REASONS.index("the STOP file")
        if self._signal:
            return REASONS.index(self._signal)
        if time.monotonic() >= self._deadline:
            return REASONS.index("--max_minutes")
        # Orphans would train on unseen, and keep the folder locked against the next launch.
        if (self._launcher and os.getppid() != self._launcher) or (self._supervisor and not is_alive(self._supervisor)):
            return REASONS.index("the end of the launcher")
        return 0

    def honoured(self, reason: str | None) -> None:
        """`reason` is None for a run that finished. A STOP file that came too late to count stops the next launch."""
        if self.stop_file and reason in (None, "the STOP file"):
            self.stop_file.unlink(missing_ok=True)
