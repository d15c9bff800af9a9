"""`Dataset.map(num_proc=...)`, for a job that may be signalled or killed at any moment."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.synchronize import Barrier

import pyarrow as pa
from datasets import Dataset
from datasets.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from trainyard.errors import ExplainedError, death_message
from trainyard.signals import STOP_SIGNALS

CAN_FORK = hasattr(signal, "sigtimedwait")  # macOS lacks it
_ORPHAN_CHECK_SECONDS = 0.2


@dataclass
class _Job:
    work: Callable[[pa.Table], str]
    all_done: Barrier
    parent: int = field(default_factory=os.getpid)
    is_forked: bool = False
    signal_mask: set[int | signal.Signals] = field(default_factory=set)


_job: _Job | None = None
"""Workers inherit it. So the function need not be picklable, and they share its models with their parent."""


def map_in_forks(work: Callable[[pa.Table], str], rows: Dataset, count: int) -> list[str]:
    """Gives each of `count` processes a share of the rows, and returns what `work` says of each share."""
    global _job
    count = min(count, len(rows))
    _job = _Job(work, multiprocessing.get_context("fork").Barrier(count))
    try:
        with without_progress_bars():
            results = rows.with_format("arrow").map(
                _work_on_share, batched=True, batch_size=None, num_proc=count, keep_in_memory=True, new_fingerprint="0"
            )
    except RuntimeError as error:
        if "abruptly died" not in str(error):
            raise
        message = death_message("a process that prepares the data")
        raise ExplainedError(f"{message}. Lower --preprocessing_num_workers; the work so far is kept") from None
    finally:
        _job = None
    return results.data["result"].to_pylist()


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """They would count the blocks of one wave, which says nothing about the whole."""
    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


def _work_on_share(share: pa.Table) -> pa.Table:
    assert _job is not None, "the start method of `multiprocess` must be fork"
    try:
        return pa.table({"result": [_job.work(share)]})
    finally:
        _job.all_done.wait()  # An idle worker holds the pool's lock. If it were killed, the pool would hang.


def _before_fork() -> None:
    """Schedulers signal every process of a job. A worker must not die of that and turn a clean stop into a failure."""
    if _job and not _job.is_forked:
        _job.signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _in_parent() -> None:
    if _job and not _job.is_forked:
        signal.pthread_sigmask(signal.SIG_SETMASK, _job.signal_mask)


def _in_child() -> None:
    if _job and not _job.is_forked:
        _job.is_forked = True
        gc.freeze()  # Collections would otherwise write to every inherited object, and so copy the parent's memory.
        threading.Thread(target=_exit_with_parent, args=(_job.parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """Ends this process when its parent is gone, or is the one that signals it."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(STOP_SIGNALS, _ORPHAN_CHECK_SECONDS)
        if received and received.si_pid == parent:
            break
    os._exit(1)


# `map` has no hook for its workers, and it also forks a manager for their queue.
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
