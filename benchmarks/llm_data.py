"""Time and peak memory of preparing a large JSONL: with a broken line, mended, and again from the cache.

python benchmarks/llm_data.py --data gsm8k.jsonl
"""

import itertools
import json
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


def write_large_file(small: Path, large: Path, size: int) -> int:
    """Returns the number of rows."""
    rows = [json.loads(line) for line in small.read_text(encoding="utf-8").splitlines()]
    with large.open("w") as file:
        for number, row in enumerate(itertools.cycle(rows), 1):
            first = next(iter(row))
            if (size := size - file.write(json.dumps({**row, first: f"{number}. {row[first]}"}) + "\n")) <= 0:
                break
    return number


def main(options: Options) -> None:
    if not options.data:
        raise UserError("--data is needed")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "large.jsonl")
        print(f"{write_large_file(Path(options.data), data, options.megabytes * 2**20):,} rows")
        flags = {"model": options.model, "train_data": data, "prepare_only": "true"}
        flags.update(cache_dir=Path(scratch, "cache"), output_dir=Path(scratch, "run"))
        size = data.stat().st_size
        with data.open("a") as file:
            print("{broken", file=file, flush=True)
            measure_script("the last line is broken", "train_llm", flags, expected_status=2)
            file.truncate(size)
        measure_script("mended", "train_llm", flags)
        measure_script("from the cache", "train_llm", flags)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
