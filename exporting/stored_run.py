"""A run as it lies on disk, seen from its checkpoints."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from training.checkpoint_format import Checkpoint, read_checkpoint, verify_files
from training.checkpoints import export_kit
from trainyard import atomic_files, run_folder
from trainyard.errors import UserError
from trainyard.text_files import read_lines, read_text


@dataclass
class StoredRun:
    path: Path
    record: dict[str, Any]
    config: dict[str, Any]
    kit: Path | None
    """The run's `export_kit/`. A run of the first release has none, but its `final/` holds the same files."""
    description: str

    @classmethod
    def around(cls, checkpoint: Path) -> "StoredRun":
        path = checkpoint.resolve().parent
        record = atomic_files.read_object(path / run_folder.RECORD)
        if "script" not in record or not (path / run_folder.CONFIG).is_file():
            raise UserError(
                f"{checkpoint} holds only weights, and must lie in its run's folder. Copy {run_folder.RECORD}, "
                f"{run_folder.CONFIG} and {run_folder.EXPORT_KIT}/ along with it"
            )
        kits = [path / name for name in (run_folder.EXPORT_KIT, run_folder.FINAL) if (path / name).is_dir()]
        kit = kits[0] if kits else None
        manifest = atomic_files.read_object(kit / export_kit.MANIFEST) if kit else {}
        if manifest.get("format_version", 1) > export_kit.FORMAT_VERSION:
            raise UserError(f"{kit} was made by a newer Trainyard: upgrade")
        try:
            config = dict(yaml.safe_load(read_text(path / run_folder.CONFIG)))
        except (yaml.YAMLError, TypeError, ValueError):
            raise UserError(f"{path / run_folder.CONFIG} is damaged") from None
        return cls(path, record, config, kit, manifest.get("description", ""))

    @property
    def script(self) -> str:
        return self.record["script"]


def open_verified(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    verify_files(checkpoint)
    return checkpoint


def best_checkpoints(run: Path, count: int, metric: str | None) -> list[Path]:
    """Ranks the checkpoints by the evaluation of their own step. The default metric is the run's."""
    steps = run_folder.checkpoint_steps(run)
    if not steps:
        raise UserError(f"--best needs a run's folder as --model, and {run} has no checkpoints")
    metric = metric or read_checkpoint(run_folder.checkpoint_path(run, steps[-1])).state["course"]["best_metric"]
    metric = "eval_" + metric.removeprefix("eval_")
    values = {}
    for _, line in read_lines(run / run_folder.METRICS):
        record = json.loads(line) if line.rstrip().endswith("}") else {}  # A running job may be midway through a line.
        if record.get("step") in steps and record.get(metric) is not None:
            values[record["step"]] = record[metric]
    if len(values) < count:
        raise UserError(
            f"--best {count}: only {len(values)} checkpoint(s) in {run} were evaluated with {metric}. "
            f"Train with --save_best_limit {count}"
        )
    ranked = sorted(values, key=values.__getitem__, reverse=not run_folder.is_lower_better(metric))
    return [run_folder.checkpoint_path(run, step) for step in sorted(ranked[:count])]
