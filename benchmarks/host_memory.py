"""Measures the host memory that a language model takes to start, resume and export under ZeRO-3 on two CPU ranks.

python benchmarks/host_memory.py --output_dir /tmp/memory --train_type lora
python benchmarks/host_memory.py --output_dir /tmp/memory --train_type full --layers 6 --checkout ../an_older_checkout

On a CPU, a rank's shard of the weights and of Adam's state is host memory too, while on a GPU it is not. Both ranks
hold a shard of the same size, so the column "extra" (rank 0 less rank 1) is what only rank 0 has to hold.

"Own" is a process's anonymous and shared memory, which the kernel cannot take back. "With files" adds the pages of
mapped files that it has touched: libraries, and weights that it reads through a memory map. The kernel drops those when
memory is short. The page cache of ordinary reads and writes is in neither. Memory is sampled every 5 ms, on Linux only.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

from llm_training.model_files import write_model
from modeling.llm.deferred import defer
from modeling.llm.source import ModelSource
from trainyard.shipped import ROOT

RANKS = 2
TRAIN_TYPES = {
    "full": ["--train_type", "full"],
    "frozen": ["--train_type", "full", "--freeze_parameters_ratio", "0.9"],
    "lora": ["--train_type", "lora", "--merge_lora", "true"],
}
# A line of rank 0's console, and the phase that begins with it.
PHASE_AFTER = {"steps of up to": "training", "checkpoint-2": "export"}
# Unlike a GPU run, a CPU run keeps the memory that it has freed, which would hide one phase behind another.
# Older checkouts have no option for that.
RUN_WITHOUT_KEEPING_MEMORY = (
    "import runpy, training.engines.cpu_tuning as tuning; tuning.keep_freed_memory = lambda: None; "
    "runpy.run_path('scripts/train_llm.py', run_name='__main__')"
)
Peaks = dict[tuple[str, int, str], float]  # GB, by phase, rank and kind of memory


def save_random_model(folder: Path, layers: int) -> int:
    """In TinyLlama's shape, which has 1.1B parameters at 22 layers. Returns their number."""
    source = ModelSource.new(hidden_size=2048, layers=layers, heads=32)
    source.config.update({"vocab_size": 32000, "intermediate_size": 5632, "num_key_value_heads": 4})
    model = source.skeleton(torch.bfloat16)
    for parameter in model.parameters():
        defer(parameter, partial(torch.normal, 0.0, 0.02, parameter.shape))
    write_model(model, torch.bfloat16, folder)
    source.tokenizer.save_pretrained(folder)
    return model.num_parameters()


def start_ranks(checkout: Path, flags: list[str]) -> list[subprocess.Popen[str]]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {
        **os.environ,
        "PYTHONPATH": str(checkout),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "MALLOC_MMAP_THRESHOLD_": "1048576",  # glibc gives every freed block of this size back at once
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(RANKS),
        "LOCAL_WORLD_SIZE": str(RANKS),
    }
    return [
        subprocess.Popen(
            [sys.executable, "-c", RUN_WITHOUT_KEEPING_MEMORY, *flags],
            cwd=checkout,
            env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE if rank == 0 else None,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(RANKS)
    ]


def resident_gb(process: int) -> dict[str, float]:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith("Rss")}
    own = sizes.get("RssAnon", 0) + sizes.get("RssShmem", 0)  # a process that has just ended lists none
    return {"own": own, "with files": own + sizes.get("RssFile", 0)}


def measure(checkout: Path, flags: list[str], first_phase: str) -> Peaks:
    """Runs one launch to its end."""
    ranks = start_ranks(checkout, flags)
    phases = [first_phase]
    console: list[str] = []

    def follow_console() -> None:
        for line in ranks[0].stdout or ():
            console.append(line)
            phases.extend(phase for mark, phase in PHASE_AFTER.items() if mark in line)

    follower = threading.Thread(target=follow_console)
    follower.start()
    peaks: Peaks = defaultdict(float)
    while all(process.poll() is None for process in ranks):
        for rank, process in enumerate(ranks):
            for kind, size in resident_gb(process.pid).items():
                peaks[phases[-1], rank, kind] = max(peaks[phases[-1], rank, kind], size)
        time.sleep(0.005)
    statuses = [process.wait() for process in ranks]
    follower.join()
    if any(statuses):
        sys.exit(f"the ranks ended with {statuses}:\n{''.join(console)}")
    return peaks


def print_row(phase: str, peaks: Peaks) -> None:
    if (phase, 0, "own") not in peaks:
        sys.exit(f"the console never showed the phase {phase}")
    cells = []
    for kind in ("own", "with files"):
        first, second = peaks[phase, 0, kind], peaks[phase, 1, kind]
        cells += [f"{first:.2f}", f"{second:.2f}", f"{first - second:.2f}"]
    print(f"| {phase} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True, help="A new folder, which is removed at the end")
    parser.add_argument("--checkout", type=Path, default=ROOT, help="The Trainyard to measure")
    parser.add_argument("--train_type", choices=TRAIN_TYPES, default="full")
    parser.add_argument("--layers", type=int, default=22)
    settings = parser.parse_args()
    folder = settings.output_dir.resolve()
    if folder.exists():
        sys.exit(f"{folder} exists. Choose a new --output_dir")
    try:
        parameters = save_random_model(folder / "model", settings.layers)
        (folder / "rows.jsonl").write_text(2 * (json.dumps({"text": "The train leaves."}) + "\n"))
        flags = [
            *TRAIN_TYPES[settings.train_type],
            *("--model", f"{folder}/model", "--train_data", f"{folder}/rows.jsonl", "--stage", "pt"),
            *("--output_dir", f"{folder}/run", "--cache_dir", f"{folder}/cache", "--report_to", "none"),
            *("--deepspeed", "zero3", "--precision", "fp32", "--export_dtype", "bf16"),
            *("--max_steps", "2", "--global_batch_size", "2", "--eval_ratio", "0"),
        ]
        print(f"{parameters / 1e9:.2f}B parameters, {4 * parameters / 1e9:.1f} GB in fp32; {settings.train_type}\n")
        print("| Peak GB | Own: rank 0 | rank 1 | extra | With files: rank 0 | rank 1 | extra |\n" + "|---" * 7 + "|")
        checkout = settings.checkout.resolve()
        print_row("start", measure(checkout, [*flags, "--stop_at_step", "1"], "start"))
        resumed = measure(checkout, flags, "resume")
        for phase in ("resume", "training", "export"):
            print_row(phase, resumed)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
