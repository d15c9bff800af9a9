"""Puts the other ranks to work while rank 0 prepares the data.

Rank 0 announces a job, which is a pickled function. Every other rank starts workers for it, and each worker then
answers one item after another. All of this goes through the launcher's key-value store and uses no collective,
so no timeout runs and no GPU spins while it waits.
"""

import itertools
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from training.launch.host_memory import local_world_size
from trainyard.processes import Worker, WorkerUnavailable, local_worker, waiting_ranks

_PART_BYTES = 2**22  # the store refuses values of over 8 MiB
_LONGEST_PAUSE_SECONDS = 0.1
_MOST_WORKERS = 256  # rank 0 reads for all of them, and cannot keep more busy


class _JobEnded(Exception):
    """The message that was awaited will never come."""


class _Mailbox:
    """Messages of any size, by name."""

    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._store = dist.PrefixStore(prefix, store)

    def send(self, name: str, message: Any) -> None:
        content = pickle.dumps(message)
        starts = range(0, len(content), _PART_BYTES)
        for part, start in enumerate(starts):
            self._store.set(f"{name}/{part}", content[start : start + _PART_BYTES])  # type: ignore[arg-type]
        self._store.set(name, str(len(starts)))

    def receive(self, name: str, keep: bool = False) -> Any:
        """Waits for a message, and removes it from the store unless other ranks are to read it too."""
        pause = 0.001
        while not self._store.check([name]):
            if self._store.check(["closed"]):
                raise _JobEnded
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        keys = [f"{name}/{part}" for part in range(int(self._store.get(name)))]
        content = b"".join(self._store.get(key) for key in keys)
        if not keep:
            for key in (name, *keys):
                self._store.delete_key(key)
        return pickle.loads(content)

    def close(self) -> None:
        self._store.set("closed", "")

    def wait_until_closed(self) -> None:
        with suppress(_JobEnded):
            self.receive("nothing")


class SpareRanks:
    """One stretch of work on rank 0. Every rank makes one, with the same `number`."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, number: int) -> None:
        self.count = world_size - 1
        self.ranks_per_node = local_world_size()
        self._store = store
        self._rank = rank
        self._prefix = f"spare_ranks/{number}"
        self._announcements = _Mailbox(store, f"{self._prefix}/jobs")
        self._job_numbers = itertools.count()

    def _mailbox_of(self, job: int) -> _Mailbox:
        return _Mailbox(self._store, f"{self._prefix}/job-{job}")

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """On rank 0: what runs inside may use the other ranks. They return from `serve` when it ends."""
        token = waiting_ranks.set(self)
        try:
            yield
        finally:
            waiting_ranks.reset(token)
            self._announcements.close()

    @contextmanager
    def workers(self, function: bytes, per_rank: int, in_threads: bool) -> Iterator[list[Worker]]:
        """On rank 0: stand-ins for the workers that the other ranks start."""
        job = next(self._job_numbers)
        last_rank = min(self.count, max(1, _MOST_WORKERS // per_rank))
        mailbox = self._mailbox_of(job)
        self._announcements.send(str(job), (function, per_rank, in_threads, last_rank))
        slots = itertools.product(range(1, last_rank + 1), range(per_rank))
        try:
            yield [_remote_worker(mailbox, rank, slot) for rank, slot in slots]
        finally:
            mailbox.close()

    def serve(self) -> None:
        """On every other rank: works on rank 0's jobs until it leaves `at_work`."""
        threads_before = torch.get_num_threads()
        running = []
        with suppress(_JobEnded):
            for job in itertools.count():
                function, per_rank, in_threads, last_rank = self._announcements.receive(str(job), keep=True)
                if self._rank <= last_rank:
                    running.append(self._start(job, function, per_rank, in_threads))
        for thread in running:
            thread.join()
        torch.set_num_threads(threads_before)  # a job may have changed it, and training's last bits depend on it

    def _start(self, job: int, function: bytes, count: int, in_threads: bool) -> threading.Thread:
        """The function is unpickled in the main thread, since only there is this rank's GPU the current one."""
        mailbox = self._mailbox_of(job)
        resources = ExitStack()
        try:
            loaded = pickle.loads(function)
            workers = [resources.enter_context(local_worker(loaded, in_threads)) for _ in range(count)]
        except Exception as error:  # a model's file is not on this node, say
            workers = [_failing_worker(error)] * count

        def run_job() -> None:
            with resources:
                for slot, worker in enumerate(workers):
                    arguments = (mailbox, f"{self._rank}/{slot}", worker)
                    threading.Thread(target=_answer_requests, args=arguments, daemon=True).start()
                mailbox.wait_until_closed()

        thread = threading.Thread(target=run_job, daemon=True)
        thread.start()
        return thread


def _remote_worker(mailbox: _Mailbox, rank: int, slot: int) -> Worker:
    def call(item: Any) -> Any:
        mailbox.send(f"{rank}/{slot}/request", item)
        result, problem = mailbox.receive(f"{rank}/{slot}/reply")
        if problem is not None:
            raise WorkerUnavailable(f"rank {rank} cannot help to prepare the data: {problem}")
        return result

    return call


def _failing_worker(error: Exception) -> Worker:
    def call(_item: Any) -> Any:
        raise error

    return call


def _answer_requests(mailbox: _Mailbox, address: str, worker: Worker) -> None:
    """Rank 0 does a failed item again by itself, so it alone decides whether the data or this node is at fault."""
    reply: tuple[Any, str | None]  # The result, and the error message if there is none.
    while True:
        try:
            reply = (worker(mailbox.receive(f"{address}/request")), None)
        except (_JobEnded, dist.DistError):
            return
        except Exception as error:
            reply = (None, str(error) or type(error).__name__)
        mailbox.send(f"{address}/reply", reply)
