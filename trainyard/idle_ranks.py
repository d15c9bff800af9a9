"""Lets the ranks that wait for rank 0 take a share of its work.

`data_prep` has the work and `training` knows the ranks. Neither imports the other, so they meet here. The ranks talk
through the launcher's key-value store and use no collective, so no timeout runs and no GPU spins while they wait.
"""

import itertools
import json
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Job = Callable[[int, int], list[str]]
"""Takes a rank and the number of ranks that share the work, and returns what went wrong."""
_LONGEST_PAUSE_SECONDS = 0.1


@dataclass
class IdleRanks:
    """One stretch of work on rank 0. Every rank makes one, on a part of the store that is new."""

    store: Any
    rank: int
    size: int
    per_node: int
    _jobs: int = 0

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """On rank 0: what runs inside may use the other ranks. They return from `serve` when it ends."""
        token = idle_ranks.set(self)
        try:
            yield
        finally:
            idle_ranks.reset(token)
            self._send(f"job/{self._jobs}", None)

    def share(self, job: Job, ranks: int, folder: Path) -> list[str]:
        """On rank 0: has the first `ranks` ranks do the job. They find it in the `folder`, which must be private."""
        file = folder / "job.pickle"
        try:
            file.write_bytes(pickle.dumps(job))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return [f"This step cannot be sent to other ranks: {error}"]
        name = f"job/{self._jobs}"
        self._jobs += 1
        self._send(name, [str(file), ranks])
        try:
            own = job(0, ranks)
        finally:  # A failed rank 0 must wait too, since a collective follows.
            others = [f"Rank {rank}: {text}" for rank in range(1, ranks) for text in self._receive(f"{name}/{rank}")]
        return own + others

    def serve(self) -> None:
        """On every other rank: works on rank 0's jobs until it leaves `at_work`."""
        for number in itertools.count():
            announced = self._receive(f"job/{number}")
            if announced is None:
                return
            file, ranks = announced
            if self.rank >= ranks:
                continue
            try:
                problems = pickle.loads(Path(file).read_bytes())(self.rank, ranks)
            except Exception as error:  # a model's file is not on this node, say
                problems = [f"{type(error).__name__}: {error}"]
            self._send(f"job/{number}/{self.rank}", problems[:1])

    def _send(self, name: str, message: Any) -> None:
        self.store.set(name, json.dumps(message))

    def _receive(self, name: str) -> Any:
        pause = 0.001
        while not self.store.check([name]):
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return json.loads(self.store.get(name))


idle_ranks: ContextVar[IdleRanks | None] = ContextVar("idle_ranks", default=None)
"""Set on rank 0 inside `Run.prepare`, for as long as the other ranks have nothing else to do."""
