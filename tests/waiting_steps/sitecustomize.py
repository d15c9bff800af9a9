"""On PYTHONPATH, each start of a SLURM job takes one step and then waits for a stop, while $WAIT_WHILE exists."""

import os
import time
from pathlib import Path

from training.launch.stopping import StopRequests

_pending = StopRequests.pending


def _has_taken_its_step(requests):
    metrics = requests.stop_file.with_name("metrics.jsonl")
    step = int(os.environ.get("SLURM_RESTART_COUNT", "0")) + 1
    return metrics.exists() and f'"step": {step}, "loss"' in metrics.read_text()


def wait_for_a_stop(requests):
    while Path(os.environ["WAIT_WHILE"]).exists() and _has_taken_its_step(requests) and not _pending(requests):
        time.sleep(0.05)
    return _pending(requests)


StopRequests.pending = wait_for_a_stop
