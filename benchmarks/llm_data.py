"""Time and peak memory of preparing a large JSONL of chats, on one core and on two, and of doing so again.

python benchmarks/llm_data.py --data gsm8k.jsonl
"""

import itertools
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import measure_script
from training.command_line import option, run_command
from trainyard.errors import UserError


@dataclass
class Options:
    data: str = option("", "A JSONL whose rows are repeated, each with a number before its first value", is_path=True)
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Gives the tokenizer and the template", is_path=True)
    megabytes: int = option(1024, "The size to repeat it to", at_least=1)
    one_core: bool = option(True, "Also prepare it with one worker on one core, which takes longest")


def write_large_file(small: Path, large: Path, size: int) -> int:
    """Returns the number of rows."""
    rows = [json.loads(line) for line in small.read_text(encoding="utf-8").splitlines()]
    written = 0
    with large.open("w") as file:
        for number, row in enumerate(itertools.cycle(rows), 1):
            first = next(iter(row))
            written += file.write(json.dumps({**row, first: f"{number}. {row[first]}"}) + "\n")
            if written >= size:
                break
    return number


def measure_preparation(label: str, options: Options, data: Path, cores: int, expected_status: int = 0) -> None:
    """The script gets as many cores as workers. The memory is that of its largest process."""
    flags = {
        "model": options.model,
        "train_data": data,
        "prepare_only": "true",
        "preprocessing_num_workers": cores,
        "cache_dir": data.parent / "cache",
        "output_dir": data.parent / "run",
    }
    all_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(all_cores)[:cores])
    measure_script(label, "train_llm", flags, expected_status)
    os.sched_setaffinity(0, all_cores)


def main(options: Options) -> None:
    if not options.data:
        raise UserError("--data is needed")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "large.jsonl")
        cache = Path(scratch, "cache")
        write_large_file(Path(options.data), data, options.megabytes * 2**20 // 10)
        measure_preparation("a tenth of the file, on two cores", options, data, cores=2)
        shutil.rmtree(cache)

        rows = write_large_file(Path(options.data), data, options.megabytes * 2**20)
        print(f"{rows:,} rows")
        size = data.stat().st_size
        with data.open("a") as file:
            print("{broken", file=file, flush=True)
            measure_preparation("the last line is broken", options, data, cores=2, expected_status=2)
            file.truncate(size)
        shutil.rmtree(cache)
        measure_preparation("on two cores", options, data, cores=2)
        measure_preparation("from the cache", options, data, cores=2)
        with data.open("a") as file:
            print(Path(options.data).read_text(encoding="utf-8").splitlines()[0], file=file)
        measure_preparation("after one more row", options, data, cores=2)
        if options.one_core:
            shutil.rmtree(cache)
            measure_preparation("on one core", options, data, cores=1)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
