"""Time and peak memory of preparing a large JSONL of chats: here, in another checkout, and with TRL's SFTTrainer.

python benchmarks/llm_data.py --data gsm8k.jsonl --trl true
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from training.command_line import option, run_command
from trainyard.errors import UserError
from trainyard.shipped import ROOT

OUR_SCRIPT = ROOT / "scripts/train_llm.py"
TRL_SCRIPT = ROOT / "benchmarks/peers/trl_preparation.py"


@dataclass
class Options:
    data: str = option("", "A JSONL whose rows start with a question and its answer. They are repeated", is_path=True)
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Gives the tokenizer and the template", is_path=True)
    megabytes: int = option(1024, "The size to repeat it to", at_least=1)
    checkout: str | None = option(None, "Also time the scripts of this other checkout", is_path=True)
    trl: bool = option(False, "Also time TRL, which must be installed")
    all_cases: bool = option(True, "Also time a broken file, the cache, one more row and one core")


def write_chats(small: Path, large: Path, size: int) -> int:
    """Each question gets a number, so that no two rows are the same. Returns the number of rows."""
    rows = [list(json.loads(line).values()) for line in small.read_text(encoding="utf-8").splitlines()]
    written = 0
    with large.open("w") as file:
        for number, (question, answer, *_) in enumerate(itertools.cycle(rows), 1):
            messages = [{"role": "user", "content": f"{number}. {question}"}, {"role": "assistant", "content": answer}]
            written += file.write(json.dumps({"messages": messages}) + "\n")
            if written >= size:
                break
    return number


def measure(label: str, script: Path, model: str, data: Path, cores: int = 2, expected_status: int = 0) -> None:
    """From launch to exit, with a worker for each core. The memory is that of the largest process."""
    flags = {"model": model, "train_data": data, "cache_dir": data.parent / "cache", "preprocessing_num_workers": cores}
    if script != TRL_SCRIPT:
        flags.update(prepare_only="true", output_dir=tempfile.mkdtemp(dir=data.parent))
    command = [sys.executable, str(script), *(f"--{name}={value}" for name, value in flags.items())]
    checkout = script.parents[1]  # Its packages must come before the installed ones.
    environment = {**os.environ, "PYTHONPATH": str(checkout)}

    all_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(all_cores)[:cores])
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment).pid, 0)
    seconds = time.monotonic() - started
    os.sched_setaffinity(0, all_cores)
    if os.waitstatus_to_exitcode(status) != expected_status:
        sys.exit(f"{label}: {script} did not end with status {expected_status}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} CPU seconds, {usage.ru_maxrss / 1024:.0f} MB", flush=True)


def measure_other_cases(options: Options, data: Path) -> None:
    cache = data.parent / "cache"
    measure("from the cache", OUR_SCRIPT, options.model, data)
    with data.open("r+") as file:
        first_line = file.readline()
        file.seek(0, os.SEEK_END)
        file.write(first_line)
    measure("after one more row", OUR_SCRIPT, options.model, data)
    shutil.rmtree(cache)
    measure("on one core", OUR_SCRIPT, options.model, data, cores=1)
    shutil.rmtree(cache)
    with data.open("a") as file:
        file.write("{broken\n")
    measure("the last line is broken", OUR_SCRIPT, options.model, data, expected_status=2)


def main(options: Options) -> None:
    if not options.data:
        raise UserError("--data is needed")
    scripts = {}
    if options.trl:
        scripts["TRL"] = TRL_SCRIPT
    if options.checkout:
        scripts[options.checkout] = Path(options.checkout).absolute() / OUR_SCRIPT.relative_to(ROOT)
    scripts["this checkout"] = OUR_SCRIPT

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "large.jsonl")
        print(f"{write_chats(Path(options.data), data, options.megabytes * 2**20):,} rows")
        for name, script in scripts.items():
            shutil.rmtree(Path(scratch, "cache"), ignore_errors=True)
            measure(f"{name}, on two cores", script, options.model, data)
        if options.all_cases:
            measure_other_cases(options, data)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
