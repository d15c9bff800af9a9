"""Teaches SmolVLM with LoRA to read crops of FUNSD's regions, and scores it beside its base on held-out forms.

python benchmarks/vlm_funsd.py --data funsd/training_data
python benchmarks/vlm_funsd.py --data funsd/training_data --race true      # the speed beside TRL's instead
"""

import json
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.measuring import measure_script
from training.command_line import option, run_command
from trainyard.errors import UserError
from trainyard.run_folder import METRICS
from trainyard.shipped import ROOT

PROMPT = "<image>Write out the text in this image."
MARGIN = 6
CHARACTERS = range(3, 25)
BATCH_SIZE = 4
RACED_STEPS = 3


@dataclass
class Options:
    data: str = option("", "FUNSD's training_data, with images/ and annotations/", is_path=True)
    model: str = option("HuggingFaceTB/SmolVLM-256M-Instruct", "The base")
    output_dir: str = option("outputs/vlm_funsd", "Must be new, for the time to mean anything")
    train_rows: int = option(80, "Crops to train on, once", at_least=BATCH_SIZE * RACED_STEPS)
    eval_rows: int = option(40, "Crops from every fifth form", at_least=1)
    race: bool = option(False, "Time a few steps here and in TRL")


def write_crops(forms: list[Path], count: int, path: Path) -> Path:
    regions = [(form, region) for form in forms for region in json.loads(form.read_bytes())["form"]]
    short = [(form, region) for form, region in regions if len(plain(region["text"])) in CHARACTERS]
    lines = []
    for index, (form, region) in enumerate(random.Random(0).sample(short, count)):
        left, top, right, bottom = region["box"]
        page = Image.open(form.parents[1] / "images" / f"{form.stem}.png").convert("RGB")
        crop = page.crop((left - MARGIN, top - MARGIN, right + MARGIN, bottom + MARGIN))
        # The model stretches an image to a square, so the crop is laid on a white one.
        square = Image.new("RGB", (max(crop.size), max(crop.size)), "white")
        square.paste(crop, ((square.width - crop.width) // 2, (square.height - crop.height) // 2))
        name = f"{path.stem}-{index:04d}.png"
        square.save(path.with_name(name))
        messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": region["text"]}]
        lines.append(json.dumps({"messages": messages, "images": [name]}) + "\n")
    path.write_text("".join(lines), encoding="utf-8")
    return path


def plain(text: str) -> str:
    return re.sub(r"\W", "", text.lower())


def score(model: Path, rows: Path, output: Path) -> None:
    """By the second count, the base loses nothing for its wording, its letter case or its punctuation."""
    flags = {"model": model, "input": rows, "output": output, "max_new_tokens": 32}
    measure_script(f"answering with {model}", "generate_text", flags)
    lines = [json.loads(line) for line in output.read_bytes().splitlines()]
    exact = sum(line["exact_match"] for line in lines)
    contained = sum(plain(line["reference"]) in plain(line["completion"]) for line in lines)
    print(f"  of {len(lines)} answers, {exact:.0f} are exact, and {contained} contain the text", flush=True)


def race(options: Options, flags: dict[str, Any], folder: Path) -> None:
    """The first step is left out on both sides."""
    measure_script(
        "ours", "train_llm", {**flags, "max_steps": RACED_STEPS, "logging_steps": 1, "output_dir": folder / "ours"}
    )
    records = [json.loads(line) for line in (folder / "ours" / METRICS).read_bytes().splitlines()]
    report = json.loads((folder / "ours/data_report.json").read_bytes())
    seconds_per_row = [report["train"]["lengths"]["median"] / record["tokens_per_second"] for record in records[1:]]
    print(f"ours: {len(seconds_per_row) / sum(seconds_per_row):.3f} rows a second", flush=True)
    peer = [
        ROOT / "benchmarks/peers/trl_vlm.py",
        options.model,
        flags["train_data"],
        folder / "trl",
        BATCH_SIZE,
        RACED_STEPS,
    ]
    subprocess.run([sys.executable, *map(str, peer)], check=True)


def main(options: Options) -> None:
    forms = sorted(Path(options.data).glob("annotations/*.json"))
    folder = Path(options.output_dir)
    if not forms or folder.exists():
        raise UserError("give --data, FUNSD's training_data, and an --output_dir that is new")
    folder.mkdir(parents=True)
    train = write_crops(
        [form for index, form in enumerate(forms) if index % 5], options.train_rows, folder / "train.jsonl"
    )
    held_out = write_crops(forms[::5], options.eval_rows, folder / "eval.jsonl")
    flags = {"config": "llm/vision_lora", "model": options.model, "train_data": train, "eval_ratio": 0}
    flags.update(global_batch_size=BATCH_SIZE, cache_dir=folder / "cache", report_to="none")
    if options.race:
        race(options, flags, folder)
        return
    measure_script("training", "train_llm", {**flags, "merge_lora": "true", "output_dir": folder / "run"})
    # Without steps, this is the base with the same settings for images.
    measure_script("copying the base", "train_llm", {**flags, "max_steps": 0, "output_dir": folder / "base"})
    score(folder / "run/final", held_out, folder / "tuned.jsonl")
    score(folder / "base/final", held_out, folder / "base.jsonl")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
