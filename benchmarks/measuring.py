"""Runs a script for a benchmark."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainyard.run_folder import METRICS
from trainyard.shipped import ROOT


def train_for_benchmark(script: str, recipe: str | None, folder: Path, flags: Mapping[str, object]) -> dict[str, Any]:
    """Trains in a new folder, with an empty cache, and returns the last evaluation."""
    if folder.exists():
        sys.exit(f"{folder} exists. The time only means something in a new --output_dir")
    own = {**({"config": recipe} if recipe else {}), "output_dir": folder, "cache_dir": folder / "cache"}
    measure_script(f"{folder.name}, from launch to exit", script, {**own, **flags})
    records = map(json.loads, (folder / METRICS).read_text().splitlines())
    return [record for record in records if "eval_loss" in record][-1]


def measure_script(label: str, script: str, flags: Mapping[str, object], expected_status: int = 0) -> None:
    """Prints the time from launch to exit, and the peak resident memory."""
    command = [
        sys.executable,
        str(ROOT / f"scripts/{script}.py"),
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_status:
        sys.exit(f"{label}: {script} did not end with status {expected_status}")
    print(f"{label}: {time.monotonic() - started:.0f} s, {usage.ru_maxrss / 1024:.0f} MB", flush=True)
