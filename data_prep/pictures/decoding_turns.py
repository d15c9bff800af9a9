"""Lets one worker at a time decode a huge picture, so that the memory for those does not grow with the cores."""

import fcntl
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _renew_thread_lock() -> None:
    """A fork would inherit the lock in whatever state it has."""
    global _among_threads
    _among_threads = threading.Lock()


def _nameless_file() -> int:
    descriptor, name = tempfile.mkstemp()
    Path(name).unlink()
    return descriptor


# Forked workers inherit the file. Unlike a semaphore, its lock is freed when its holder is killed.
_among_processes = _nameless_file()
_among_threads = threading.Lock()
os.register_at_fork(after_in_child=_renew_thread_lock)


@contextmanager
def decoding_turn() -> Iterator[None]:
    with _among_threads:
        _set_lock(fcntl.LOCK_EX)
        try:
            yield
        finally:
            _set_lock(fcntl.LOCK_UN)


def _set_lock(operation: int) -> None:
    with suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.lockf(_among_processes, operation)
