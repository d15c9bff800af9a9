from pathlib import Path
from typing import Any

from training.checkpoint_format import Checkpoint, DamagedCheckpoint, open_checkpoint
from training.history import History, missing_paths_in
from training.resume import Course, continue_course, logger
from training.run import Run
from training.start import choose_checkpoint, history_of


def find_checkpoint(run: Run[Any]) -> Checkpoint | None:
    damaged: dict[Path, str] = {}
    while chosen := choose_checkpoint(history_of(run, damaged), run.options.resume_from_checkpoint):
        try:
            return open_checkpoint(chosen.path, run.world)
        except DamagedCheckpoint as error:
            damaged[chosen.path] = str(error)
            logger.warning("%s", error)
    return None


def follow_stored_course(course: Course, stored: Course, run: Run[Any], is_branch: bool) -> None:
    history = History(run.path, missing_paths=missing_paths_in([stored]))
    continuation = continue_course(course, stored, run.options, run.world.size, is_branch, history.was_moved)
    course.global_batch_size = continuation.global_batch_size
    run.options.gradient_accumulation_steps = continuation.accumulation
    for note in continuation.notes:
        logger.info("%s", note)
