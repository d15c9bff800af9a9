"""Short jobs that the page waits for, each in a scratch folder: checking data, and trying a model."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainyard.shipped import ROOT
from webui.launch import child_environment, masked, secret_values

_SHOWN_CHARACTERS = 20_000


@dataclass
class Errand:
    folder: Path
    output: str = ""
    exit_status: int | None = None

    def run(
        self, script: str, flags: Sequence[str], variables: Mapping[str, str], secrets: Mapping[str, str]
    ) -> Iterator[None]:
        """Yields twice a second. A browser that stops listening ends the job."""
        environment = child_environment(variables, secrets)
        hidden = secret_values(environment, [*secrets])
        with tempfile.TemporaryFile() as console:
            command = [sys.executable, str(ROOT / "scripts" / f"{script}.py"), *flags]
            child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=console, stderr=console)
            try:
                while self.exit_status is None:
                    time.sleep(0.5)
                    self.exit_status = child.poll()
                    text = os.pread(console.fileno(), 2**22, 0).decode(errors="replace")
                    self.output = masked(text.replace(f"{self.folder}/", ""), hidden)[-_SHOWN_CHARACTERS:]
                    yield
            finally:
                child.terminate()
                child.wait()


@contextmanager
def new_errand() -> Iterator[Errand]:
    with tempfile.TemporaryDirectory(prefix="trainyard-errand-") as folder:
        yield Errand(Path(folder))
