"""Worker processes, on this rank or on another, that apply one function to one item at a time.

`data_prep` has the work and `training` knows the ranks. Neither imports the other, so they meet here.
"""

import gc
import multiprocessing
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, Protocol

from trainyard.errors import ExplainedError, death_message
from trainyard.signals import stop_signals_blocked

Worker = Callable[[Any], Any]
"""Takes an item, and blocks until it has the function's result."""
_ORPHAN_CHECK_SECONDS = 0.2
_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"


class WorkerUnavailable(Exception):
    """A worker on another rank could not do an item, which one of this rank's own must now do."""


class OtherRanks(Protocol):
    count: int
    """How many ranks wait for this one."""
    ranks_per_node: int

    def workers(self, function: bytes, per_rank: int, in_threads: bool) -> AbstractContextManager[list[Worker]]:
        """Has each of the ranks start that many of `local_worker` for the pickled function."""


waiting_ranks: ContextVar[OtherRanks | None] = ContextVar("waiting_ranks", default=None)
"""Set on rank 0 inside `Run.prepare`, for as long as the other ranks have nothing else to do."""


def local_worker(function: Worker, in_threads: bool) -> AbstractContextManager[Worker]:
    """Forks a process, which shares this one's memory and so need not import torch again.

    A forked process cannot use its parent's GPU. With `in_threads`, the caller's thread runs the function itself.
    """
    return nullcontext(function) if in_threads else _forked_worker(function)


@contextmanager
def tokenizers_on_one_core() -> Iterator[None]:
    """A forked process that used its parent's tokenizer threads would hang, and the library warns unless it is told."""
    before = os.environ.get(_TOKENIZER_THREADS)
    os.environ[_TOKENIZER_THREADS] = "false"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_TOKENIZER_THREADS]
        else:
            os.environ[_TOKENIZER_THREADS] = before


@contextmanager
def _forked_worker(function: Worker) -> Iterator[Worker]:
    context = multiprocessing.get_context("fork")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=_serve, args=(function, child_end, os.getpid()), daemon=True)
    # Schedulers signal every process of a job. A worker must not die of that and turn a clean stop into a failure.
    with stop_signals_blocked(), tokenizers_on_one_core():
        process.start()
    child_end.close()

    def call(item: Any) -> Any:
        # Plain pickles, because `Connection.send` would move tensors through shared memory, which may be scarce.
        request = pickle.dumps(item)
        try:
            parent_end.send_bytes(request)
            result, error = pickle.loads(parent_end.recv_bytes())
        except (EOFError, OSError):
            message = death_message("a process that prepares the data")
            raise ExplainedError(f"{message}. Lower --preprocessing_num_workers; the work so far is kept") from None
        if error is not None:
            raise error
        return result

    try:
        yield call
    finally:
        process.kill()  # a worker writes no file, so it may end at any moment
        process.join()


def _serve(function: Worker, connection: Connection, parent: int) -> None:
    gc.freeze()  # Collections would otherwise write to every inherited object, and so copy the parent's memory.
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    while True:
        request = connection.recv_bytes()
        try:
            reply = pickle.dumps((function(pickle.loads(request)), None))
        except Exception as error:
            reply = pickle.dumps((None, _for_the_parent(error)))
        connection.send_bytes(reply)


def _exit_with_parent(parent: int) -> None:
    """A parent that is killed cannot end its workers, so they watch for that themselves."""
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    os._exit(1)


def _for_the_parent(error: Exception) -> Exception:
    """Pickling drops an exception's traceback, and some exceptions do not survive it at all."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a worker process:\n{trace}")
    return error
