"""Short jobs that the page waits for, each in a scratch folder: such as checking data or trying a model."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trainyard.shipped import ROOT
from webui.launch import child_environment, masked, secret_values

_READ_BYTES = 2**22
_SHOWN_CHARACTERS = 20_000
_SECONDS_BETWEEN_YIELDS = 20  # Each one costs the browser some work, and on a busy machine they would pile up.


@dataclass
class ScratchJob:
    folder: Path
    output: str = ""
    exit_status: int | None = None

    def run(
        self, script: str, flags: Sequence[str], variables: Mapping[str, str], secrets: Mapping[str, str]
    ) -> Iterator[None]:
        """Yields now and then while the job runs, since that is how a browser that has left comes to end it."""
        environment = child_environment(variables, secrets)
        hidden = secret_values(environment, [*secrets])
        with tempfile.TemporaryFile() as console:
            command = [sys.executable, str(ROOT / "scripts" / f"{script}.py"), *flags]
            child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=console, stderr=console)
            try:
                while self.exit_status is None:
                    with suppress(subprocess.TimeoutExpired):
                        self.exit_status = child.wait(_SECONDS_BETWEEN_YIELDS)
                    text = os.pread(console.fileno(), _READ_BYTES, 0).decode(errors="replace")
                    text = text.replace(f"{self.folder}/", "")
                    self.output = masked(text, hidden)[-_SHOWN_CHARACTERS:]
                    if self.exit_status is None:
                        yield
            finally:
                child.terminate()
                child.wait()


@contextmanager
def new_scratch_job() -> Iterator[ScratchJob]:
    with tempfile.TemporaryDirectory(prefix="trainyard-scratch-") as folder:
        yield ScratchJob(Path(folder))
