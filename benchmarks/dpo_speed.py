"""Pairs per second of DPO beside TRL's DPOTrainer: the same pairs, model, LoRA and batch, with the reference passes.

python benchmarks/dpo_speed.py --data preferences.json
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.measuring import measure_script
from training.command_line import option, parse
from trainyard.errors import UserError, exit_on_explained_error

RATE = 5e-5


@dataclass
class Options:
    data: str = option("", "A JSON array with instruction, input, chosen and rejected", is_path=True)
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or folder", is_path=True)
    pairs: int = option(160, "The first so many pairs with two different sides", at_least=1)
    batch_size: int = option(8, "Pairs in a step", at_least=1)


def read_pairs(options: Options) -> list[dict[str, Any]]:
    rows = [row for row in json.loads(Path(options.data).read_text()) if row["chosen"] != row["rejected"]]
    return [
        {
            "prompt": [{"role": "user", "content": "\n".join(filter(None, (row["instruction"], row["input"])))}],
            **{side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")},
        }
        for row in rows[: options.pairs]
    ]


def run_ours(options: Options, pairs: list[dict[str, Any]], folder: Path) -> tuple[float, float]:
    """The seconds from the start of the reference pass to the last checkpoint, and the first loss."""
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = {"model": options.model, "train_data": folder / "pairs.jsonl", "global_batch_size": options.batch_size}
    flags.update(num_train_epochs=1, learning_rate=RATE, eval_ratio=0, logging_steps=1, report_to="none")
    flags.update(output_dir=folder / "run", cache_dir=folder / "cache", precision="fp32")
    measure_script("ours, from launch to exit", "train_preference", flags)
    log = (folder / "run/logs/rank-0.log").read_text().splitlines()
    start, end = (next(line[:23] for line in log if mark in line) for mark in (" INFO Asking the", " INFO Saved "))
    first = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[0])
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds(), first["loss"]


def run_trl(options: Options, pairs: list[dict[str, Any]], folder: Path) -> tuple[float, float]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    settings = {"per_device_train_batch_size": options.batch_size, "num_train_epochs": 1, "learning_rate": RATE}
    # Its default gradient checkpointing would slow it down, and ours is off too.
    plain = {"bf16": False, "gradient_checkpointing": False, "use_cpu": not torch.cuda.is_available()}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        args=DPOConfig(str(folder / "trl"), **settings, **plain, **quiet),
        train_dataset=Dataset.from_list(pairs),
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"),
    )
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started, trainer.state.log_history[0]["loss"]


def main(options: Options) -> None:
    if not options.data:
        raise UserError("--data is needed")
    pairs = read_pairs(options)
    with tempfile.TemporaryDirectory() as scratch:
        results = {name: run(options, pairs, Path(scratch)) for name, run in (("ours", run_ours), ("TRL", run_trl))}
    for name, (seconds, loss) in results.items():
        print(f"{name}: {len(pairs) / seconds:.2f} pairs/s, first loss {loss:.4f}")
    print(f"ratio: {results['TRL'][0] / results['ours'][0]:.2f}")


if __name__ == "__main__":
    with exit_on_explained_error():
        main(parse(Options, sys.argv[1:], __doc__.partition("\n")[0]))
