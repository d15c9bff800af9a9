"""The workers that prepare data: how many there are, and threads for light work."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from data_prep.data_warnings import Warnings, collecting_warnings
from trainyard.cores import usable_cores
from trainyard.idle_ranks import idle_ranks

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_DEFAULT_WORKERS = 16
_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"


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
    ranks = idle_ranks.get()
    ranks_per_node = ranks.per_node if ranks else 1
    count = count or min(usable_cores(), _MOST_DEFAULT_WORKERS * ranks_per_node)
    # With one thread per torch call, results do not depend on the machine's cores or the launcher's settings.
    threads_before = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        with _tokenizers_on_one_core():
            yield Workers(pool, count, shard_folder)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads_before)


@contextmanager
def _tokenizers_on_one_core() -> Iterator[None]:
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


class PerRank(Generic[Result]):
    """Holds what cannot be pickled, such as a model on a GPU. Each rank that gets it makes its own `value`."""

    def __init__(self, make: Callable[[], Result]) -> None:
        self._make = make
        self.value = make()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerRank, (self._make,)
