"""How soon the launcher is up, and how it answers with 200 runs, a log of 100 MB and 100,000 records.

apt-get install chromium; pip install playwright
python benchmarks/webui_load.py
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from trainyard import run_folder
from trainyard.shipped import ROOT


def write_runs(root: Path) -> None:
    for index in range(200):
        ((folder := root / f"run-{index}") / run_folder.LOGS).mkdir(parents=True)
        (folder / run_folder.RECORD).write_text(json.dumps({"script": "train_llm"}))
        (folder / run_folder.STATUS).write_text(json.dumps({"state": "stopped", "step": index, "max_steps": 200}))
    (folder / run_folder.LOGS / "rank-0.log").write_text(("step " * 19 + "done\n") * 10**6 + "the last line")
    records = (
        {"step": step, **{f"metric_{count}": math.sin(step * count / 9e3) for count in range(8)}}
        for step in range(10**5)
    )
    (folder / run_folder.METRICS).write_text("".join(json.dumps(record) + "\n" for record in records))


@contextmanager
def timed(label: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - started:.1f} s", flush=True)


def main(root: Path) -> None:
    write_runs(root)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        command = [sys.executable, str(ROOT / "scripts/serve_webui.py"), "--port", "0", "--runs_dir", str(root)]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        try:
            with timed("until the server answers"):
                assert server.stdout
                page.goto(server.stdout.readline().split()[3], wait_until="commit")
            with timed("until the browser shows the form"):
                page.locator("#llm-start").wait_for()
            with timed("the list of runs"):
                page.get_by_role("tab", name="Runs").click()
                (link := page.get_by_role("link", name="run-199")).wait_for()
            with timed("the large run's log and curves"):
                link.click()
                page.get_by_text("the last line").wait_for()
                page.locator("#curves canvas, #curves svg.marks").nth(5).wait_for()
            with timed("a dry run meanwhile"):
                page.get_by_role("tab", name="Language models").click()
                page.locator("#llm-dry-run").click()
                page.locator("#llm-command").wait_for()
        finally:
            server.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
