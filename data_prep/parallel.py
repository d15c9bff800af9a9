"""Runs work on a stream in several threads, in order and in bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from trainyard.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """Threads are enough: decoding, resampling, FFTs and ONNX all release the interpreter lock."""

    def __init__(self, pool: ThreadPoolExecutor, count: int) -> None:
        self._pool = pool
        self._count = count

    def map(self, function: Callable[[Item], Result], items: Iterable[Item], chunk: int = 1) -> Iterator[Result]:
        def work(part: list[Item]) -> list[Result]:
            return [function(item) for item in part]

        pending: deque[Future[list[Result]]] = deque()
        stream = iter(items)
        while part := list(itertools.islice(stream, chunk)):
            pending.append(self._pool.submit(work, part))
            if len(pending) > 2 * self._count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


@contextmanager
def start_workers(count: int | None) -> Iterator[Workers]:
    count = count or min(usable_cores(), 16)
    # With one thread per torch call, results do not depend on the machine's cores or the launcher's settings.
    threads_before = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield Workers(pool, count)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads_before)
