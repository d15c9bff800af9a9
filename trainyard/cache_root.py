"""Where prepared data and compiled code are kept. The cache holds the user's data, so other users are kept out."""

import os
import stat
from pathlib import Path

from trainyard.errors import UserError

_PRIVATE = 0o700


def cache_root(chosen: str | None) -> Path:
    """Makes the folder. `chosen` is the value of `--cache_dir`.

    A folder that the user names and that exists keeps its permissions: that is how a team shares a cache.
    """
    named = chosen or os.environ.get("TRAINYARD_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainyard"
    return private_folder(Path(named or default).expanduser().absolute(), may_be_shared=bool(named))


def private_folder(folder: Path, may_be_shared: bool) -> Path:
    try:
        folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
    except OSError:
        return folder  # whoever needs to write there says why that fails
    if not may_be_shared and folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        _close_to_others(folder)
    return folder


def _close_to_others(folder: Path) -> None:
    try:
        folder.chmod(_PRIVATE)
    except OSError as error:
        if os.access(folder, os.W_OK):  # a read-only cache gets none of this run's data
            raise UserError(
                f"the cache {folder} cannot be made private: {error.strerror}. "
                "Choose another --cache_dir, or name this one there to share it"
            ) from None
