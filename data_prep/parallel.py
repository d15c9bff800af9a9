"""The workers that prepare data: processes on every core of every rank, and threads for light work."""

import itertools
import logging
import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from data_prep.data_warnings import Warnings, collecting_warnings
from trainyard.cores import usable_cores
from trainyard.processes import Worker, WorkerUnavailable, local_worker, tokenizers_on_one_core, waiting_ranks

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_DEFAULT_WORKERS = 16


class Workers:
    """What a preparation gets to work with. Its heavy steps go through `data_prep.shards`."""

    def __init__(self, pool: ThreadPoolExecutor, count: int, shard_folder: Path | None = None) -> None:
        self._pool = pool
        self.count = count
        """The workers of one node."""
        self.shard_folder = shard_folder
        self.warnings = Warnings()
        """Those from the workers. They are kept apart from the readers', which run ahead by some number of blocks."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item], chunk: int = 1) -> Iterator[Result]:
        """Runs in threads of this process, in order and in bounded memory. The results are not kept."""

        def work(part: list[Item]) -> tuple[list[Result], Warnings]:
            with collecting_warnings() as warnings:
                return [function(item) for item in part], warnings

        def finish_oldest() -> list[Result]:
            results, warnings = pending.popleft().result()
            self.warnings.extend(warnings.as_list())
            return results

        pending: deque[Future[tuple[list[Result], Warnings]]] = deque()
        stream = iter(items)
        while part := list(itertools.islice(stream, chunk)):
            pending.append(self._pool.submit(work, part))
            if len(pending) > 2 * self.count:
                yield from finish_oldest()
        while pending:
            yield from finish_oldest()


@contextmanager
def start_workers(count: int | None, shard_folder: Path | None = None) -> Iterator[Workers]:
    other_ranks = waiting_ranks.get()
    ranks_per_node = other_ranks.ranks_per_node if other_ranks else 1
    count = count or min(usable_cores(), _MOST_DEFAULT_WORKERS * ranks_per_node)
    # With one thread per torch call, results do not depend on the machine's cores or the launcher's settings.
    threads_before = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        with tokenizers_on_one_core():
            yield Workers(pool, count, shard_folder)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads_before)


class PerRank(Generic[Result]):
    """Holds what cannot be pickled, such as a model on a GPU. Each rank that gets it makes its own `value`."""

    def __init__(self, make: Callable[[], Result]) -> None:
        self._make = make
        self.value = make()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerRank, (self._make,)


class ProcessPool:
    """Applies one function to items, on this rank and on those that wait for it.

    Each worker is driven by a thread that takes items from one queue, so a slow node simply gets fewer of them.
    This rank starts one worker with each of the first items, so that a small job forks few processes.
    """

    def __init__(self, function: Worker, workers_per_node: int, in_threads: bool) -> None:
        self._function = partial(_on_one_core, function)
        self._in_threads = in_threads
        self._tasks: queue.SimpleQueue[tuple[Any, Future[Any]] | None] = queue.SimpleQueue()
        self._resources = ExitStack()
        self._is_closed = False
        self._guard = threading.Lock()
        self._has_warned = False
        self._own_limit = workers_per_node
        self._own_count = 0
        self._remote_count = 0
        self.done_elsewhere = 0
        """How many items the other ranks did."""

    @property
    def size(self) -> int:
        """How many workers have been started."""
        return self._own_count + self._remote_count

    def submit(self, item: Any) -> Future[Any]:
        if self.size == 0:
            self._call_in_other_ranks()
        if self._own_count < self._own_limit:
            self._own_count += 1
            worker = self._resources.enter_context(local_worker(self._function, self._in_threads))
            self._start_driving(worker, is_remote=False)
        future: Future[Any] = Future()
        self._tasks.put((item, future))
        return future

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self.size):
            self._tasks.put(None)
        self._resources.close()

    def _call_in_other_ranks(self) -> None:
        other_ranks = waiting_ranks.get()
        if other_ranks is None:
            return
        pickled = self._pickled_function()
        if pickled is None:
            return
        per_rank = max(1, self._own_limit // other_ranks.ranks_per_node)
        self._own_limit = per_rank
        for worker in self._resources.enter_context(other_ranks.workers(pickled, per_rank, self._in_threads)):
            self._remote_count += 1
            self._start_driving(worker, is_remote=True)

    def _start_driving(self, worker: Worker, is_remote: bool) -> None:
        threading.Thread(target=self._drive, args=(worker, is_remote), daemon=True).start()

    def _pickled_function(self) -> bytes | None:
        try:
            return pickle.dumps(self._function)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            logger.warning("Rank 0 does this step of the preparation alone, since it cannot be sent: %s", error)
            return None

    def _drive(self, worker: Worker, is_remote: bool) -> None:
        while True:
            task = self._tasks.get()
            if task is None or self._is_closed:
                return
            item, future = task
            try:
                result = worker(item)
            except WorkerUnavailable as problem:
                self._warn_once(problem)
                self._tasks.put(task)
                return
            except Exception as error:
                future.set_exception(error)
                continue
            if is_remote:
                with self._guard:
                    self.done_elsewhere += 1
            future.set_result(result)

    def _warn_once(self, problem: WorkerUnavailable) -> None:
        with self._guard:
            if not self._has_warned:
                logger.warning("%s. The other workers take over", problem)
            self._has_warned = True


def _on_one_core(function: Worker, item: Any) -> Any:
    """Items run side by side instead. A forked process that used its parent's thread pools would also hang."""
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
    return function(item)
