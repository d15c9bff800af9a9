"""Time and peak memory of data preparation as the corpus grows tenfold, and the time of a large batch plan.

python benchmarks/data_scaling.py --recordings free-spoken-digit-dataset/recordings
"""

import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import measure_script
from training.batch_plan import BatchPlan
from training.command_line import option, run_command
from trainyard.errors import UserError


@dataclass
class Options:
    recordings: str = option("", "A folder of wav files", is_path=True)
    plan_rows: int = option(5_000_000, "Rows of the batch plan", at_least=1)


def measure_preparation(name: str, data: Path, cache: Path, workers: int) -> None:
    flags = {"train_data": data, "cache_dir": cache, "preprocessing_num_workers": workers, "prepare_only": "true"}
    measure_script(f"{name}, {workers} thread(s)", "train_cosyvoice", {**flags, "output_dir": data.parent / "run"})


def measure_plan(rows: int) -> None:
    lengths = np.random.default_rng(0).integers(30, 500, rows)
    for size, tokens in ((64, None), (None, 8000)):
        started = time.monotonic()
        plan = BatchPlan(lengths, seed=0, size=size, tokens=tokens)
        plan.examples(steps := plan.steps_in(1))
        batch = f"{size} examples" if size else f"{tokens} tokens"
        print(f"an epoch of {rows:,} rows in {steps:,} steps of {batch}: {time.monotonic() - started:.2f} s")


def main(options: Options) -> None:
    recordings = sorted(Path(options.recordings).glob("*.wav"))
    if not recordings:
        raise UserError("--recordings must be a folder of wav files")
    with tempfile.TemporaryDirectory() as scratch:
        data, cache = Path(scratch, "clips.jsonl"), Path(scratch, "cache")
        for copies, workers in ((1, 2), (10, 1), (10, 2)):
            rows = [
                {"audio": str(path), "text": f"{path.stem} {copy}"} for copy in range(copies) for path in recordings
            ]
            data.write_text("\n".join(map(json.dumps, rows)))
            shutil.rmtree(cache, ignore_errors=True)
            measure_preparation(f"{len(rows):,} clips", data, cache, workers)
        measure_preparation(f"{len(rows):,} clips from the cache", data, cache, workers)
    measure_plan(options.plan_rows)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
