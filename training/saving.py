"""What a run keeps: checkpoints, the best one among them, `final/`, and their uploads."""

import hashlib
import logging
import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from training import hub
from training.checkpoint import DamagedCheckpoint, open_checkpoint, save_checkpoint
from training.engine import Engine
from training.model_card import write_model_card
from training.resume import Course, Progress
from training.run import Run
from training.task import Task, Weights
from trainyard import durable, run_folder
from trainyard.errors import ExplainedError, UserError

logger = logging.getLogger(__name__)


class Saver:
    def __init__(
        self, run: Run[Any], task: Task, engine: Engine, course: Course, progress: Progress, repository: str | None
    ) -> None:
        self._run = run
        self._task = task
        self._engine = engine
        self._course = course
        self._progress = progress
        self._repository = repository
        self._saved_at = time.monotonic()
        in_folder = progress.step in run.on_main(lambda: run_folder.checkpoint_steps(run.path))
        self.saved_step = progress.step if in_folder else None

    def is_overdue(self) -> bool:
        return 0 < 60 * self._run.options.save_minutes <= time.monotonic() - self._saved_at

    def beats_best(self) -> bool:
        """Whether this step was evaluated, with a better result than any checkpoint."""
        progress, metric = self._progress, self._run.options.metric_for_best_model
        if progress.evaluated_step != progress.step or not progress.last_evaluation:
            return False
        if metric not in progress.last_evaluation:
            raise UserError(f"--metric_for_best_model {metric} is none of: {', '.join(progress.last_evaluation)}")
        value, sign = progress.last_evaluation[metric], 1 if "loss" in metric else -1
        best = sign * progress.best_evaluation[metric] if progress.best_evaluation else math.inf
        return progress.step > 0 and value is not None and sign * value < best

    def save(self, prune: bool = True) -> None:
        run, progress = self._run, self._progress
        if self.beats_best():
            progress.best_step, progress.best_evaluation = progress.step, progress.last_evaluation
        if self.saved_step != progress.step:
            progress.loss_scaler = self._engine.loss_scaler_state()
            path = run_folder.checkpoint_path(run.path, progress.step)
            state = {"course": asdict(self._course), "progress": asdict(progress)}
            save_checkpoint(path, self._engine, state, run.watchdog.beat)
            logger.info("Saved %s", path)
            self.saved_step, self._saved_at = progress.step, time.monotonic()
        if prune:
            run.on_main(self._prune)

    def _prune(self) -> None:
        if limit := self._run.options.save_total_limit:
            for step in run_folder.checkpoint_steps(self._run.path)[:-limit]:
                if step != self._progress.best_step:
                    durable.remove_folder(run_folder.checkpoint_path(self._run.path, step))

    def upload_midway(self) -> None:
        """After a save. A hub that is down costs a warning, not the run."""
        run, repository, progress = self._run, self._repository, self._progress
        if repository is None or run.options.hub_strategy == "end":
            return
        weights = self._engine.gather_weights(self._task.exports_frozen)

        def export_and_upload() -> None:
            folder = run.path / ".upload"
            evaluation = progress.last_evaluation if progress.evaluated_step == progress.step else {}
            self._export(weights, folder, progress.step, evaluation)
            try:
                hub.upload(repository, folder, progress.step)
                self._upload_checkpoint(repository)
            except ExplainedError as error:
                logger.warning("%s", error)
            durable.remove_folder(folder)

        run.on_main(export_and_upload)

    def _upload_checkpoint(self, repository: str) -> None:
        path = run_folder.checkpoint_path(self._run.path, self._progress.step)
        subfolders = {"checkpoint": "last-checkpoint", "all_checkpoints": path.name}
        if (subfolder := subfolders.get(self._run.options.hub_strategy)) and path.is_dir():
            hub.upload(repository, path, self._progress.step, subfolder)

    def export_final(self) -> None:
        run, progress = self._run, self._progress
        weights = self._engine.gather_weights(self._task.exports_frozen)
        step, evaluation = progress.step, progress.last_evaluation
        if run.options.load_best_model_at_end and progress.best_step is not None and progress.best_step != step:
            step, evaluation = progress.best_step, progress.best_evaluation
            try:
                best = open_checkpoint(run_folder.checkpoint_path(run.path, step), run.world)
            except DamagedCheckpoint as error:
                raise UserError(f"{error}. Run again with --load_best_model_at_end false for the last step") from None
            if run.world.is_main:
                weights.update(best.tensors("model"))
        final = run.path / run_folder.FINAL

        def replace_final() -> str:
            if final.exists() and _listing_digest(final) != run.folder.record.get("final_listing"):
                logger.warning("%s was changed by hand, and is kept as %s", final, durable.set_aside(final).name)
            self._export(weights, final, step, evaluation)
            return _listing_digest(final)

        run.folder.update_record(final_listing=run.on_main(replace_final))
        logger.info("Wrote the model of step %d to %s", step, final)
        if repository := self._repository:
            run.on_main(lambda: hub.upload(repository, final, step))
            run.on_main(lambda: self._upload_checkpoint(repository))

    def _export(self, weights: Weights, folder: Path, step: int, evaluation: dict[str, Any]) -> None:
        with durable.new_folder(folder) as draft:
            self._task.export(weights, draft)
            write_model_card(draft, self._run.script, self._task.description, self._course, step, evaluation)


def _listing_digest(folder: Path) -> str:
    files = [(path.relative_to(folder), path.lstat()) for path in sorted(folder.rglob("*")) if not path.is_dir()]
    listing = [(str(name), status.st_size, status.st_mtime_ns) for name, status in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
