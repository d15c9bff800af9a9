"""Checks on weights that a run starts from and that no checkpoint holds, such as a frozen backbone's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from training.run import Run
from trainyard import run_folder
from trainyard.fingerprints import fingerprint_files


def check_unless_resuming(run: Run[Any], check: Callable[[], None]) -> None:
    """Runs `check` on rank 0. A run that has already trained from its weights may go on without it."""

    def check_a_new_run() -> None:
        resumes = run.options.resume_from_checkpoint or run_folder.holds_training(run.path)
        if not resumes:
            check()

    run.on_main(check_a_new_run)


def fingerprint_frozen(run: Run[Any], files_by_option: dict[str, list[Path]]) -> dict[str, str]:
    """Gives `Task.frozen_models`. A launch that does not train needs none, and is spared reading the files."""
    if run.options.prepare_only or run.options.eval_only:
        return {}
    return run.on_main(lambda: {name: fingerprint_files(files) for name, files in files_by_option.items()})
