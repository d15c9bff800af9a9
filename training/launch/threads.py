"""How many CPU threads a rank computes with. Launchers set one, which would leave most of a node idle."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from training.launch.launcher import launcher_limited_threads
from trainyard.cores import usable_cores

logger = logging.getLogger(__name__)
_MOST_FOR_CPU_TRAINING = 16


class Threads:
    """A number that the user chose is never changed. Nor is that of a run on CPUs, whose last bits depend on it."""

    def __init__(self, on_gpu: bool) -> None:
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        cores = usable_cores()
        limited = launcher_limited_threads()
        self._may_change = on_gpu and (limited or "OMP_NUM_THREADS" not in os.environ)
        if self._may_change:
            torch.set_num_threads(max(1, cores // local_ranks))  # for the offloaded optimizer, above all
        elif limited and "RANK" not in os.environ:
            torch.set_num_threads(min(cores, _MOST_FOR_CPU_TRAINING))
        if cores < local_ranks and os.environ.get("LOCAL_RANK", "0") == "0":
            logger.warning(
                "the %d processes of this node share %d core(s), and will be slow. Under SLURM, raise --cpus-per-task",
                local_ranks,
                cores,
            )

    @contextmanager
    def all_cores(self) -> Iterator[None]:
        """Gives one rank all the cores, for work that it does while the others sleep."""
        before = torch.get_num_threads()
        if not self._may_change or before == usable_cores():
            yield
            return
        torch.set_num_threads(usable_cores())
        try:
            yield
        finally:
            torch.set_num_threads(before)
