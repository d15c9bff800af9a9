"""Keeps a rank from waiting for ever: for a rank that failed or died, or in a stall."""

import faulthandler
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import psutil

from training.launch.folder import Ending, Folder
from training.launch.launcher import is_alive
from training.launch.world import World
from trainyard.errors import death_message

_POLL_SECONDS = 0.5
_CAUSE_SECONDS = 3.0


class Watchdog:
    """Without a `beat` for half the timeout, it writes every thread's stack to the log; after all of it, it leaves."""

    def __init__(
        self, folder: Folder, log: TextIO, world: World, timeout: float, leave: Callable[[Ending], None]
    ) -> None:
        self.also_check: Callable[[], Ending | None] | None = None
        self._folder = folder
        self._log = log
        self._timeout = timeout
        self._alone = world.size == 1
        self._is_main = world.is_main
        self._neighbours = _ranks_on_this_node(world)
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

    def wait_for_cause(self) -> Ending | None:
        """A dying process closes its connections a moment before it can be seen to be dead."""
        deadline = time.monotonic() + _CAUSE_SECONDS
        while time.monotonic() < deadline:
            ending = self._folder.read_ending() or self._death()
            if ending:
                return ending
            time.sleep(0.05)
        return None

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            check = self.also_check
            ending = self._folder.read_ending() or self._death() or self._stall() or (check and check())
            if ending is None and self._is_main:
                ending = self._folder.moved_away()
            if ending and not self._closed.is_set():
                self._leave(ending)

    def _death(self) -> Ending | None:
        """NCCL does not notice that a rank on the same node is gone."""
        dead = next((rank for rank, process in self._neighbours.items() if not is_alive(process)), None)
        if dead is None:
            return None
        return self._folder.clean_ending or Ending("failed", death_message(f"rank {dead}"), 1)

    def _stall(self) -> Ending | None:
        last_beat = self._last_beat
        if self._alone or last_beat is None or time.monotonic() - last_beat < self._timeout:
            return None
        return stall(self._timeout)


def _ranks_on_this_node(world: World) -> dict[int, psutil.Process]:
    """Those with our parent, which also leaves out ranks in other containers."""
    launcher = (socket.gethostname(), os.getppid())
    ranks = enumerate(world.gather((launcher, os.getpid())))
    wanted = {pid: rank for rank, (theirs, pid) in ranks if theirs == launcher}
    with suppress(psutil.Error):
        return {wanted[child.pid]: child for child in psutil.Process(os.getppid()).children() if child.pid in wanted}
    return {}


def stall(timeout: float) -> Ending:
    message = f"no progress for {timeout:g} seconds (--ddp_timeout). Every rank's stack is in its file under logs/"
    return Ending("failed", message, 1, is_stall=True)
