"""Where prepared data and compiled code are kept."""

import os
from pathlib import Path


def cache_root(chosen: str | None) -> Path:
    """`chosen` is the value of `--cache_dir`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainyard"
    return Path(chosen or os.environ.get("TRAINYARD_CACHE") or default).expanduser().absolute()
