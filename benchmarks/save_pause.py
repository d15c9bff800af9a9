"""How long training stands still for a checkpoint of CosyVoice2's size, in the background and in the foreground.

python benchmarks/save_pause.py --work_dir /a/folder/on/the/disk/to/measure

The weights are random, and the rows short: only the saves are timed. It needs 20 GB of disk, and 16 GB of memory.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from modeling.cosyvoice.config import OFFICIAL_BACKBONE, OFFICIAL_CODES
from modeling.cosyvoice.folder import CosyVoiceFolder

ROOT = Path(__file__).parents[1]
SAVED = re.compile(r"Saved \S+: (?P<size>.+) in (?P<written>[\d.]+) s, and training paused for (?P<paused>[\d.]+) s")


def write_inputs(folder: Path) -> None:
    source = CosyVoiceFolder.new(hidden_size=896, layers=24, heads=14, codes=OFFICIAL_CODES)
    source.config.backbone.update(OFFICIAL_BACKBONE)
    (folder / "model").mkdir()
    source.export(source.build_model().state_dict(), folder / "model")
    tokens = np.random.default_rng(0).integers(OFFICIAL_CODES, size=(64, 50))
    rows = [
        json.dumps({"text": f"This is row {index}.", "speech_tokens": row}) for index, row in enumerate(tokens.tolist())
    ]
    (folder / "rows.jsonl").write_text("\n".join(rows))


def measure(folder: Path, in_background: bool, save_steps: int, saves: int) -> list[re.Match[str]]:
    """The log lines of the saves along the way. The one at the end is left out, since nothing waits for it."""
    with tempfile.TemporaryDirectory(dir=folder) as output_dir:
        options = {
            "model": folder / "model",
            "train_data": folder / "rows.jsonl",
            "cache_dir": folder / "cache",
            "output_dir": output_dir,
            "eval_ratio": 0,
            "global_batch_size": 2,
            "max_steps": save_steps * (saves + 1),
            "save_steps": save_steps,
            "save_total_limit": 1,
            "save_in_background": str(in_background).lower(),
            "torch_compile": "false",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = [sys.executable, str(ROOT / "scripts/train_cosyvoice.py"), *flags]
        console = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return list(SAVED.finditer(console))[:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=Path, help="Default: the temporary folder")
    parser.add_argument("--save_steps", type=int, default=300, help="They must take longer than a save is written for")
    parser.add_argument("--saves", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work_dir) as name:
        write_inputs(Path(name))
        print("| Save | Size | Written in | Training paused for |\n|---|---|---|---|")
        for label, in_background in {"background": True, "foreground": False}.items():
            saves = measure(Path(name), in_background, arguments.save_steps if in_background else 1, arguments.saves)
            written = statistics.median(float(save["written"]) for save in saves)
            paused = ", ".join(save["paused"] for save in saves)
            print(f"| {label} | {saves[0]['size']} | {written:.1f} s | {paused} s |", flush=True)


if __name__ == "__main__":
    main()
