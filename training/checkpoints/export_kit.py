"""A run's `export_kit/`: the files with which any of its checkpoints becomes a model, without the data."""

from pathlib import Path

from training.task import Task
from trainyard import atomic_files, run_folder

FORMAT_VERSION = 1
MANIFEST = "kit.json"


def write_export_kit(run: Path, task: Task, is_new_run: bool) -> None:
    """For rank 0, once the model is built. A resumed run keeps the kit that it has."""
    kit = run / run_folder.EXPORT_KIT
    if task.export_kit is None or (kit.exists() and not is_new_run):
        return
    with atomic_files.new_folder(kit) as draft:
        task.export_kit(draft)
        atomic_files.write_json(draft / MANIFEST, {"format_version": FORMAT_VERSION, "description": task.description})
