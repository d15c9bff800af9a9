"""Makes the calls of the Python API safe in threads. Different models work side by side."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from inference.inputs import as_user_errors
from modeling.cuda_graphs import can_capture
from modeling.devices import best_device
from trainyard import turns

Item = TypeVar("Item")


class Calls:
    """The calls of one model take turns, since networks and tokenizers keep state while they work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        # While a CUDA graph is captured, no other thread may wait for the device.
        beside_others = turns.alone() if can_capture(best_device()) else turns.shared()
        with self._lock, beside_others, as_user_errors():
            yield

    def in_turns(self, items: Iterator[Item]) -> Iterator[Item]:
        """Takes a turn for each item, so that a reader who pauses holds up nobody."""
        while True:
            with self.turn():
                item = next(items, None)
            if item is None:
                return
            yield item
