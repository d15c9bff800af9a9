"""Times one side of a comparison from outside, by the lines that it prints."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

_BEGINNING = re.compile(r"Asking the reference model|\d+ steps of up to")
_STEP = re.compile(r"step (\d+)/(\d+)  (loss .*)")
_FIGURE = re.compile(r"(\w+) (-?\d[\d.e+-]*)")
_FALLBACK = re.compile(r"is switched off")  # the side is then not what its name says
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HF": "1",
    "USE_HUB_KERNELS": "NO",
}


@dataclass
class Side:
    name: str
    command: Sequence[object]
    """It gets an `--output_dir`, and prints its steps as our scripts do."""
    rivalry: str = ""
    same_first_batch: bool = True
    threads: int | None = None
    amount: float | None = None
    """If its timed steps hold another amount than the work's."""


@dataclass
class Target:
    title: str
    side: str
    beside: str
    ratio: float
    """How many times as fast as `beside` the side should be."""
    mfu: float | None = None


@dataclass
class Work:
    title: str
    sides: list[Side]
    """Ours first."""
    warm_up: int
    """The steps that are not timed, and that `amount` and `operations` leave out."""
    amount: float
    unit: str
    operations: float = 0
    """The floating-point operations that the result needs: none for padding, unused logits or a repeated opening."""
    resident_bytes: int = 0
    loss_tolerance: float = 1e-3
    remark: str = ""
    targets: list[Target] = field(default_factory=list)


@dataclass
class Lap:
    startup_seconds: float
    seconds: float
    first_loss: float
    peak_mb: float
    data_wait: float
    logged_mfu: float = 0.0


def run_side(side: Side, threads: int, warm_up: int, last_step: int | None = None) -> Lap | None:
    """None if it is one of several rival settings, and does not run here. It is ended before it saves anything."""
    environment = {**os.environ, **_QUIET, "OMP_NUM_THREADS": str(side.threads or threads), "PYTHONUNBUFFERED": "1"}
    records: list[dict[str, float]] = []
    last_lines = deque[str](maxlen=30)
    began = 0.0
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        command = [*map(str, side.command), "--output_dir", folder]
        launched = time.perf_counter()
        child = subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        try:
            for line in child.stdout or ():
                now = time.perf_counter()
                last_lines.append(line)
                if _BEGINNING.search(line) and not began:
                    began = now
                if _FALLBACK.search(line):
                    print(f"{side.name}: {line.strip()}", flush=True)
                step = _STEP.search(line)
                if not step:
                    continue
                records.append({name: float(value) for name, value in _FIGURE.findall(step[3])})
                ends.append(now)
                if int(step[1]) in (last_step, int(step[2])):
                    timed = records[warm_up:]
                    return Lap(
                        startup_seconds=began - launched,
                        seconds=now - [began, *ends][warm_up],
                        first_loss=records[0]["loss"],
                        peak_mb=records[-1]["peak_memory_mb"],
                        data_wait=statistics.mean(record.get("data_wait", 0) for record in timed),
                        logged_mfu=statistics.median(record.get("mfu", 0) for record in timed),
                    )
        finally:
            _end(child)
    if not side.rivalry:
        sys.exit(f"{side.name} failed:\n{''.join(last_lines)}")
    print(f"{side.name} does not run here: {last_lines[-1].strip()[:200]}", flush=True)
    return None


def _end(child: subprocess.Popen[str]) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(child.pid).children(recursive=True), psutil.Process(child.pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    child.communicate()
