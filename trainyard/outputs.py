"""The files that a script writes for the user, outside a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainyard import durable
from trainyard.errors import UserError


def check_free(path: Path, overwrite: bool, flag: str = "--output") -> None:
    if path.is_dir() or (path.exists() and not overwrite):
        raise UserError(f"{path} exists. Choose another {flag}, or add --overwrite true")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a draft, whose suffix says nothing about the format."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with durable.new_file(path) as draft:
            yield draft
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}") from None
