"""One log file per rank. The console gets rank 0's messages, and every rank's warnings."""

import faulthandler
import io
import logging
import sys
import warnings
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from trainyard.terminal import printable

_LOGGERS = ("__main__", "data_prep", "exporting", "inference", "llm_training", "modeling", "scripts", "training")
FILE_ONLY = {"file_only": True}


class _Formatter(logging.Formatter):
    """Messages quote users' files, which may hold a terminal's escape sequences."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        serious = record.levelno >= logging.WARNING
        stream = sys.stderr if serious else sys.stdout
        try:
            tqdm.write((f"{record.levelname.lower()}: " if serious else "") + self.format(record), file=stream)
            stream.flush()
        except (OSError, UnicodeError):
            pass  # a launcher that died with our pipe must not cost the save


def _attach(handler: logging.Handler) -> None:
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(handler)


def escape_unprintable() -> None:
    """A terminal that is not UTF-8 must not cost the output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def log_to_console(rank: int) -> None:
    escape_unprintable()
    logging.raiseExceptions = False  # a full disk is reported once, not with every line
    for name in ("broadcast_buffers", "torch.distributed.*"):  # Accelerate's and DeepSpeed's calls, not the user's
        warnings.filterwarnings("ignore", f"`{name}` is deprecated", FutureWarning)
    console = _Console(logging.INFO if rank == 0 else logging.WARNING)
    console.setFormatter(_Formatter())
    _attach(console)


def log_warnings_plainly() -> None:
    """For scripts without a run folder, whose warnings reach the console through Python's fallback handler."""
    if logging.lastResort:
        logging.lastResort.setFormatter(_Formatter())


def log_to_file(folder: Path, rank: int) -> TextIO:
    file = (folder / f"rank-{rank}.log").open("a", encoding="utf-8", errors="backslashreplace")
    handler = logging.StreamHandler(file)
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    _attach(handler)
    faulthandler.enable(file)  # for crashes in native code
    return file
