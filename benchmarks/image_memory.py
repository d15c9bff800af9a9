"""The peak memory of answering and training with many photos and with huge pictures, on a tiny Qwen2.5-VL.

python benchmarks/image_memory.py
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from trainyard.shipped import ROOT

PHOTO = (4000, 3000)
HUGE = (12000, 12000)
SAVE_MODEL = "import sys; from tests.tiny_vlms import save_vlm; save_vlm(sys.argv[1], 'qwen2_5_vl')"


def write_picture(path: Path, size: tuple[int, int], mode: str) -> None:
    coarse = np.random.default_rng(list(path.name.encode())).integers(0, 256, (9, 12, len(mode)), dtype=np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST).save(path)


def write_rows(path: Path, images_by_row: list[list[str]]) -> Path:
    with path.open("w") as file:
        for number, names in enumerate(images_by_row):
            print(json.dumps({"query": f"what is {number}?", "response": "a train", "images": names}), file=file)
    return path


def memory_of(parent: psutil.Process) -> int:
    """With its workers. A page that they share counts once."""
    total = 0
    with suppress(psutil.Error):
        for process in (parent, *parent.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def measure(label: str, script: str, *arguments: str | Path) -> None:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, ROOT / "scripts" / script, *arguments], stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            time.sleep(0.1)
        log.seek(0)
        if process.returncode:
            sys.exit(log.read())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{label}: {peak / 2**20:,.0f} MB, {seconds:.1f} CPU seconds with the imports", flush=True)


def main(folder: Path) -> None:
    model = folder / "model"
    subprocess.run([sys.executable, "-c", SAVE_MODEL, model], cwd=ROOT, check=True, capture_output=True)
    photos = [f"{number}.jpg" for number in range(60)]
    for name in photos:
        write_picture(folder / name, PHOTO, "RGB")
    for count in (6, 60):
        rows = write_rows(folder / f"{count}.jsonl", [photos[:count]])
        answering = ("--input", rows, "--output", folder / f"answers-{count}.jsonl", "--max_new_tokens", "2")
        measure(f"generate_text, {count} photos in a row", "generate_text.py", "--model", model, *answering)

    training: tuple[str | Path, ...] = (
        "--model",
        model,
        "--max_steps",
        "1",
        "--global_batch_size",
        "1",
        "--eval_ratio",
        "0",
    )
    training += ("--report_to", "none", "--cache_dir", folder / "cache", "--dataloader_num_workers", "0")
    for name, size, mode in (("photo.jpg", PHOTO, "RGB"), ("huge.jpg", HUGE, "RGB"), ("huge.png", HUGE, "RGBA")):
        write_picture(folder / name, size, mode)
        data = ("--train_data", write_rows(folder / f"{name}.jsonl", [[name]]), "--output_dir", folder / f"run-{name}")
        measure(f"train_llm, one {size[0]}x{size[1]} {Path(name).suffix}", "train_llm.py", *training, *data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
