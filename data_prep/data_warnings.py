"""Collects what readers pass over or doubt, for the top-level `warnings` of `data_report.json`.

A reader calls `warn`, however deep it is. Whoever runs the reader wraps it in `collecting_warnings`.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)
MAX_MESSAGES = 500
MAX_PLACES = 100
MAX_MESSAGE_CHARACTERS = 1000
_MESSAGES_IN_LOG = 20
_OVERFLOW = f"there are warnings of more than {MAX_MESSAGES} kinds, and the others are only counted"


class Warnings:
    """Warnings in the order in which they first came. Equal messages are merged, and keep their first places."""

    def __init__(self) -> None:
        self._by_message: dict[str, dict[str, Any]] = {}

    def add(self, message: str, places: Iterable[str], count: int = 1) -> None:
        message = message[:MAX_MESSAGE_CHARACTERS]
        if message not in self._by_message and len(self._by_message) >= MAX_MESSAGES:
            message = _OVERFLOW
        entry = self._by_message.setdefault(message, {"message": message, "count": 0, "places": []})
        entry["count"] += count
        for place in places:
            if len(entry["places"]) >= MAX_PLACES:
                break
            if place not in entry["places"]:
                entry["places"].append(place)

    def extend(self, warnings: Iterable[dict[str, Any]]) -> None:
        """Merges the `as_list` of another collector, such as a worker's."""
        for warning in warnings:
            self.add(warning["message"], warning["places"], warning["count"])

    def as_list(self) -> list[dict[str, Any]]:
        """As JSON: each warning has a `message`, a `count`, and its first `places`."""
        return [{**entry, "places": list(entry["places"])} for entry in self._by_message.values()]


_collector: ContextVar[Warnings | None] = ContextVar("collector", default=None)


def warn(place: str | Path, message: str) -> None:
    """Reports something about a file, or about a `file:line`. Outside `collecting_warnings` it is logged.

    Leave what differs from row to row out of the message, so that a million rows make one warning.
    """
    collector = _collector.get()
    if collector is None:
        logger.warning("%s: %s", place, message)
    else:
        collector.add(message, [str(place)])


@contextmanager
def collecting_warnings() -> Iterator[Warnings]:
    """Takes the warnings of this thread. An outer collector does not see them, so it also serves to drop them."""
    collector = Warnings()
    token = _collector.set(collector)
    try:
        yield collector
    finally:
        _collector.reset(token)


def log_warnings(warnings: list[dict[str, Any]]) -> None:
    for warning in warnings[:_MESSAGES_IN_LOG]:
        place = warning["places"][0]
        if warning["count"] > 1:
            place += f" and {warning['count'] - 1:,} more"
        logger.warning("%s: %s", place, warning["message"])
    if len(warnings) > _MESSAGES_IN_LOG:
        logger.warning("%d more warnings are in data_report.json", len(warnings) - _MESSAGES_IN_LOG)


@contextmanager
def logging_warnings() -> Iterator[None]:
    """Logs the readers' warnings at the end, so that one which holds for a thousand files is shown once."""
    with collecting_warnings() as warnings:
        try:
            yield
        finally:
            log_warnings(warnings.as_list())
