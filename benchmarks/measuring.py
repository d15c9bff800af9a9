"""Runs a script for a benchmark."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping

from trainyard.shipped import ROOT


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
