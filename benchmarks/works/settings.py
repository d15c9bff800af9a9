"""What the works share: their options, and the commands of our side and of the peers'."""

import importlib.metadata
import json
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from benchmarks.racing import Side
from data_prep.prepared import PreparedSplit, open_split
from training.batch_plan import BatchPlan
from training.command_line import option
from training.compiling import LEAST_STEPS
from trainyard.shipped import ROOT

Row = TypeVar("Row")
SEED, RATE = 42, 1e-5
PEERS = {"trl": "trl==1.20.0", "swift": "ms-swift==4.6.0"}
_SHAPE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_QWEN2_5 = {
    "0.5B": (151936, 896, 4864, 24, 14, 2),
    "1.5B": (151936, 1536, 8960, 28, 12, 2),
    "7B": (152064, 3584, 18944, 28, 28, 4),
    "tiny": (512, 32, 64, 2, 4, 2),
}


@dataclass
class Settings:
    instructions: str = option("", "JSONL of instructions in Alpaca's columns", is_path=True)
    preferences: str = option("", "A JSON array with instruction, input, chosen and rejected", is_path=True)
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or folder", is_path=True)
    precision: Literal["fp32", "bf16"] = option("bf16" if torch.cuda.is_available() else "fp32", "On all sides")
    threads: int | None = option(None, "Default: one per core", at_least=1)
    warm_up: int = option(2, "Optimizer steps before the clock starts", at_least=0)
    steps: int = option(2, "Optimizer steps that are timed", at_least=1)
    scale: int = option(1, "Multiplies every batch size, to fill a GPU", at_least=1)
    environments: str = option("outputs/peers", "Where the peers are installed", is_path=True)
    _: KW_ONLY
    tiny: bool = option(False, "Shrink the made-up models and data, to try the command without a GPU")

    @property
    def all_steps(self) -> int:
        return self.warm_up + self.steps

    def timed_batches(self, lengths: np.ndarray, size: int) -> list[np.ndarray]:
        plan = BatchPlan(lengths, SEED, size)
        return [plan.examples(step + 1)[1] for step in range(self.warm_up, self.all_steps)]

    def loss_tolerance(self) -> float:
        return 1e-3 if self.precision == "fp32" else 2e-2

    def ours(self, script: str, folder: Path, **flags: Any) -> list[object]:
        """The command, with its data prepared already. It asks for a long run, to get a real run's defaults."""
        shared = {
            "precision": self.precision,
            "max_steps": self.all_steps + LEAST_STEPS,
            "seed": SEED,
            "eval_ratio": 0,
            "report_to": "none",
            "save_steps": 0,  # as for the peers. Or the memory for a save would be set aside in the timed steps
        }
        schedule = {"learning_rate": RATE, "lr_scheduler_type": "constant", "warmup_steps": 0, "logging_steps": 1}
        given = {**shared, **schedule, "cache_dir": folder / "cache", **flags}
        command = [
            sys.executable,
            str(ROOT / f"scripts/{script}.py"),
            *(f"--{name}={value}" for name, value in given.items()),
        ]
        subprocess.run(
            [*command, "--prepare_only=true", f"--output_dir={folder / 'prepared'}"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return [*command]

    def peer(self, package: str | None, script: str, **flags: Any) -> list[object]:
        python = self._python_with(package) if package else sys.executable
        given = {"precision": self.precision, "learning_rate": RATE, **flags}
        return [python, ROOT / f"benchmarks/peers/{script}.py", *(f"--{name}={value}" for name, value in given.items())]

    def _python_with(self, package: str) -> Path:
        """Ours if it has the peer. Else one of its own, which borrows ours, so that torch is the same."""
        name, _, version = PEERS[package].partition("==")
        if any(installed.version == version for installed in importlib.metadata.distributions(name=name)):
            return Path(sys.executable)
        folder = Path(self.environments, package).absolute()
        if not (folder / "installed").exists():
            venv.create(folder, symlinks=True, with_pip=True)
            (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", PEERS[package]], check=True)
            (folder / "installed").touch()
        return folder / "bin/python"


def our_sides(command: list[object]) -> list[Side]:
    """With default flags, and without what they switch on for speed on this device."""
    if torch.cuda.is_available():
        return [Side("Trainyard", command), Side("Trainyard, uncompiled", [*command, "--torch_compile=false"])]
    return [Side("Trainyard", command), Side("Trainyard, CPU tuning off", [*command, "--cpu_tuning=false"])]


def qwen2_shape(size: str, tiny: bool) -> dict[str, Any]:
    """The configuration of a Qwen2.5 model."""
    shape = dict(zip(_SHAPE, _QWEN2_5["tiny" if tiny else size], strict=True))
    return {**shape, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": size != "7B"}


def prepared_split(folder: Path) -> PreparedSplit:
    """After one call of `Settings.ours`."""
    split = open_split(next(folder.glob("cache/*/train*")).parent, "train")
    assert split is not None
    return split


def write_rows(path: Path, rows: list[Any]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def in_plan_order(rows: Sequence[Row]) -> list[Row]:
    """Arranged so that our shuffle gives them back in this order, in which the peers read them."""
    _, order = BatchPlan(np.ones(len(rows)), SEED, len(rows)).examples(1)
    return [rows[index] for index in order.argsort()]


def decoder_operations(
    layer_weights: int, layers: int, width: int, lengths: Sequence[int], tokens: int, passes: int
) -> float:
    """`passes` counts the products with each matrix: 3 if it trains, 2 if it is frozen, 1 without gradients."""
    attention = 2 * layers * width * sum(length**2 for length in lengths)
    return 2 * passes * layer_weights * tokens + (3 if passes > 1 else 1) * attention
