"""Keeps a rank from waiting for ever: for a rank that failed, or in a stall."""

import faulthandler
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from training.folder import Ending, Folder

_POLL_SECONDS = 0.5


class Watchdog:
    """Without a `beat` for half the timeout, it writes every thread's stack to the log; after all of it, it leaves."""

    def __init__(
        self, folder: Folder, log: TextIO, timeout: float, alone: bool, leave: Callable[[Ending], None]
    ) -> None:
        self.also_check: Callable[[], Ending | None] | None = None
        self._folder = folder
        self._log = log
        self._timeout = timeout
        self._alone = alone
        self._leave = leave
        self._last_beat: float | None = None
        self._closed = threading.Event()
        self.beat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def beat(self) -> None:
        now = time.monotonic()
        if self._last_beat is None or now - self._last_beat > self._timeout / 100:
            self._last_beat = now
            # Its thread needs no interpreter lock, so it also reports a hang inside C code.
            faulthandler.dump_traceback_later(self._timeout / 2, file=self._log)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._last_beat = None
        faulthandler.cancel_dump_traceback_later()
        try:
            yield
        finally:
            self.beat()

    def close(self) -> None:
        self._closed.set()
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            check = self.also_check
            if ending := self._folder.read_ending() or self._stall() or (check and check()):
                self._leave(ending)

    def _stall(self) -> Ending | None:
        last_beat = self._last_beat
        if self._alone or last_beat is None or time.monotonic() - last_beat < self._timeout:
            return None
        return Ending("failed", stall_message(self._timeout), 1)


def stall_message(timeout: float) -> str:
    return f"no progress for {timeout:g} seconds (--ddp_timeout). Every rank's stack is in its file under logs/"
