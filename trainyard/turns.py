"""Keeps the threads of a program that uses the Python API out of each other's way."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_gate = threading.Lock()
_change = threading.Condition()
_sharing = 0


@contextmanager
def alone() -> Iterator[None]:
    """For loading: transformers then imports lazily, patches its classes and changes torch's default dtype."""
    with _gate:
        with _change:
            _change.wait_for(lambda: _sharing == 0)
        yield


@contextmanager
def shared() -> Iterator[None]:
    """Any number of these run side by side, but none beside an `alone`. Neither may be nested."""
    global _sharing
    with _gate, _change:
        _sharing += 1
    try:
        yield
    finally:
        with _change:
            _sharing -= 1
            _change.notify_all()
