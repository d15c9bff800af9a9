"""Importing this makes a run take one step and then wait for a stop, in the first start of its SLURM job."""

import os
import time

from training.launch.stopping import StopRequests

_pending = StopRequests.pending


def _has_taken_its_step(requests):
    if requests.stop_file is None:  # only rank 0 has one, and the others wait for that rank
        return False
    metrics = requests.stop_file.with_name("metrics.jsonl")
    return metrics.exists() and '"step": 1, "loss"' in metrics.read_text()


def wait_for_a_stop(requests):
    is_first_start = os.environ.get("SLURM_RESTART_COUNT", "0") == "0"
    while is_first_start and _has_taken_its_step(requests) and not _pending(requests):
        time.sleep(0.05)
    return _pending(requests)


StopRequests.pending = wait_for_a_stop
