"""The doctor's findings: they are printed as they come, and written to a report that can be passed on."""

import gc
import os
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from training.launch.world import World
from trainyard import atomic_files
from trainyard.errors import ExplainedError
from trainyard.fast_paths import describe
from trainyard.outputs import writing
from trainyard.terminal import printable

FORMAT_VERSION = 1
_NAME_OF_A_SECRET = re.compile(r"TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6  # shorter values are switches, such as TOKENIZERS_PARALLELISM=false
_HOME = re.compile(r"/(?:home|Users)/[^/\s]+")
_LOGIN_IN_A_URL = re.compile(r"(?<=://)[^/\s@]+@")


@dataclass
class Finding:
    name: str
    result: Literal["ok", "failed", "skipped"]
    detail: str
    advice: str = ""
    """What to do about a failure."""
    figures: dict[str, float] = field(default_factory=dict)


class Report:
    """All ranks keep the same findings. Only rank 0 prints and writes them."""

    def __init__(self, path: Path | None) -> None:
        self.findings: list[Finding] = []
        self._path = path
        self._is_main = os.environ.get("RANK", "0") == "0"
        self._started = time.monotonic()

    @property
    def failures(self) -> list[str]:
        return [finding.name for finding in self.findings if finding.result == "failed"]

    def check(self, world: World, name: str, advice: str, examine: Callable[[], list[Finding]]) -> None:
        """All ranks call this together. `advice` is for a failure that brings none, and for a crash."""
        self._write([Finding(name, "failed", "the doctor died in this check, or is still in it", advice)])
        gc.collect()  # the last check's model may fill the card
        try:
            findings = examine()
        except Exception as error:
            findings = [Finding(name, "failed", str(error) if isinstance(error, ExplainedError) else describe(error))]
        by_rank = world.gather(findings)
        failed_ranks = [rank for rank, theirs in enumerate(by_rank) if any(each.result == "failed" for each in theirs)]
        speaker = min(failed_ranks, default=0)
        for finding in by_rank[speaker]:
            if finding.result == "failed":
                finding.advice = finding.advice or advice
                finding.detail = f"on rank {speaker}, {finding.detail}" if speaker else finding.detail
            self.add(finding)

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        if self._is_main:
            advice = f"\n{'':8}What to do: {finding.advice}" if finding.advice else ""
            print(printable(f"{finding.result:8}{finding.name}: {finding.detail}{advice}"), flush=True)
        self._write([])

    def _write(self, unfinished: list[Finding]) -> None:
        if not (self._path and self._is_main):
            return
        checks = [
            {**asdict(each), "detail": without_private_parts(each.detail), "advice": without_private_parts(each.advice)}
            for each in self.findings + unfinished
        ]
        content = {
            "format_version": FORMAT_VERSION,
            "ok": not (self.failures or unfinished),
            "seconds": round(time.monotonic() - self._started, 1),
            "checks": checks,
        }
        with writing(self._path) as draft:
            atomic_files.write_json(draft, content)


def without_private_parts(text: str) -> str:
    """Messages of other libraries can quote anything: a token, a proxy's login, a path in someone's home."""
    for name, value in os.environ.items():
        if _NAME_OF_A_SECRET.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    for home in {Path.home(), Path.home().resolve()} - {Path("/")}:
        text = re.sub(rf"{re.escape(str(home))}\b", "~", text)
    return _HOME.sub("~", _LOGIN_IN_A_URL.sub("", text))
