"""Identifies files by their content, wherever they lie and whenever they were copied."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path

from trainyard.cores import usable_cores

resumed_data: ContextVar[frozenset[str]] = ContextVar("resumed_data", default=frozenset())
"""Inside `Run.prepare`: the fingerprints of the training data of whatever the launch may go on from."""


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Changes when any byte of any file does. The files' names and order do not count."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        digests = sorted(threads.map(_digest, paths))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
