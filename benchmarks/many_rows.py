"""Time and peak memory from launch to the first step, when the prepared data has 100 million examples.

python benchmarks/many_rows.py

The examples are short lines that `#N` repeats, so that they need only 7 GB in the temporary folder.
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import measure_script
from training.command_line import option, run_command

_DIFFERENT_LINES = 10_000
_BATCHES = {
    "64 examples a step, 3 epochs": {"global_batch_size": 64, "num_train_epochs": 3},
    "1,024 tokens a step, 1 epoch": {"global_batch_tokens": 1024, "num_train_epochs": 1},
    "1,024 tokens a step, 3 epochs": {"global_batch_tokens": 1024, "num_train_epochs": 3},
}


@dataclass
class Options:
    rows: int = option(100_000_000, "Examples in the training set", at_least=1)


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        lines = Path(scratch, "a.txt")
        lines.write_text("".join(f"{number**2 % 9973}\n" for number in range(_DIFFERENT_LINES)))
        run = Path(scratch, "run")
        flags = {"train_data": f"{lines}#{options.rows}", "cache_dir": Path(scratch, "cache"), "output_dir": run}
        measure_script(f"preparing {options.rows:,} examples", "train_llm", {**flags, "prepare_only": "true"})
        for label, batch in _BATCHES.items():
            shutil.rmtree(run)
            measure_script(f"one step and a save; {label}", "train_llm", {**flags, **batch, "stop_at_step": 1})


if __name__ == "__main__":
    run_command(Options, main, __doc__)
