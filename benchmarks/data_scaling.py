"""Time and peak memory of preparing speech as the corpus grows tenfold.

python benchmarks/data_scaling.py --recordings free-spoken-digit-dataset/recordings
"""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import measure_script
from training.command_line import option, run_command
from trainyard.errors import UserError


@dataclass
class Options:
    recordings: str = option("", "A folder of wav files", is_path=True)


def measure_preparation(name: str, data: Path, cache: Path, workers: int) -> None:
    flags = {"train_data": data, "cache_dir": cache, "preprocessing_num_workers": workers, "prepare_only": "true"}
    measure_script(f"{name}, {workers} worker(s)", "train_cosyvoice", {**flags, "output_dir": data.parent / "run"})


def main(options: Options) -> None:
    recordings = sorted(Path(options.recordings).glob("*.wav"))
    if not recordings:
        raise UserError("--recordings must be a folder of wav files")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "clips.jsonl")
        cache = Path(scratch, "cache")
        for copies, workers in ((1, 2), (10, 1), (10, 2)):
            rows = [
                {"audio": str(path), "text": f"{path.stem} {copy}"} for copy in range(copies) for path in recordings
            ]
            data.write_text("\n".join(map(json.dumps, rows)))
            shutil.rmtree(cache, ignore_errors=True)
            measure_preparation(f"{len(rows):,} clips", data, cache, workers)
        measure_preparation(f"{len(rows):,} clips from the cache", data, cache, workers)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
