"""Decides where a launch starts: afresh, from a checkpoint, or not at all."""

import logging
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from training.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, open_checkpoint
from training.command_line import default_of, fields_of
from training.options import TrainingOptions
from training.run import Run
from training.task import Task
from trainyard import durable, run_folder
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
# What a run that branches off into a new folder may change. The rest decides the data or the state's shape.
FREE_IN_A_BRANCH = {
    "learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "lr_decay_steps", "lr_decay_factor",
    "lr_decay_epochs", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm",
}  # fmt: skip


@dataclass
class Course:
    """What decides a run's result, and the layout that it last ran on."""

    options: dict[str, Any]
    global_batch_size: int | None
    global_batch_tokens: int | None
    train_data: str
    eval_data: str | None
    micro_batches: int
    per_device_batch_size: int | None
    best_metric: str
    started_from: str | None
    total_steps: int = 0
    frozen_models: dict[str, str] = field(default_factory=dict)
    """By option name, the fingerprint of weights that are not in the checkpoint. Format 1 has none."""


@dataclass
class Progress:
    """All that a run must remember beside its tensors."""

    step: int = 0
    skipped_steps: int = 0
    overflow_steps: int = 0
    extra_updates: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int = -1
    last_evaluation: dict[str, Any] = field(default_factory=dict)
    best_step: int | None = None
    best_evaluation: dict[str, Any] = field(default_factory=dict)
    unlogged: dict[str, Any] = field(default_factory=dict)
    loss_scaler: dict[str, float] = field(default_factory=dict)
    compiles_on: dict[str, bool] = field(default_factory=dict)
    """By device type, what the run decided when `--torch_compile` was not given."""
    token_limits: dict[str, int] = field(default_factory=dict)
    """By layout, what `--max_tokens_per_device auto` found."""

    @property
    def updates(self) -> int:
        return self.step - self.skipped_steps - self.overflow_steps + self.extra_updates

    def forget_best(self) -> None:
        self.best_step, self.best_evaluation = None, {}


def course_of(options: TrainingOptions, task: Task, world_size: int) -> Course:
    assert task.train is not None
    micro_batches = world_size * options.gradient_accumulation_steps
    per_device = options.per_device_train_batch_size
    values = asdict(options)
    return Course(
        options={name: values[name] for name, entry in fields_of(options).items() if entry.metadata["sets_course"]},
        global_batch_size=per_device * micro_batches if per_device else options.global_batch_size,
        global_batch_tokens=options.global_batch_tokens,
        train_data=task.train.fingerprint,
        eval_data=task.eval.fingerprint if task.eval else None,
        micro_batches=micro_batches,
        per_device_batch_size=per_device,
        best_metric=options.metric_for_best_model,
        started_from=options.resume_from_checkpoint,
        frozen_models=dict(task.frozen_models),
    )


def find_checkpoint(run: Run[Any]) -> Checkpoint | None:
    """The newest whole checkpoint, or the one that the user named. Nothing is changed on disk."""
    newest, damage = None, None
    for step in reversed(run.on_main(lambda: run_folder.checkpoint_steps(run.path))):
        try:
            newest = open_checkpoint(run_folder.checkpoint_path(run.path, step), run.world)
            break
        except DamagedCheckpoint as error:
            damage = error
            if run.world.is_main:
                logger.warning("%s", error)

    named = run.options.resume_from_checkpoint
    # The same command, run again after a kill, goes on from its own newer checkpoints.
    if named and not (newest and has_started_from(newest.state["course"]["started_from"], named, run.path)):
        if not (Path(named) / MANIFEST).is_file():
            raise UserError(f"--resume_from_checkpoint: {named} is not a checkpoint folder")
        if Path(named).parent != run.path and run_folder.holds_training(run.path):
            raise UserError(f"{run.path} holds another run than {named}. Choose a new --output_dir")
        return open_checkpoint(Path(named), run.world)
    if damage and not newest:
        raise UserError(f"{damage}. There is no earlier checkpoint: remove it to start again")
    return newest


def has_started_from(stored: str | None, named: str, folder: Path) -> bool:
    """Whether the run has already gone back to, or branched off, the named checkpoint. Either may have moved."""
    if stored is None:
        return False
    if Path(named).parent == folder:
        return Path(stored).name == Path(named).name
    return stored == named or _was_moved(stored, named)


def set_aside_later_checkpoints(folder: Path, step: int) -> None:
    """Damaged checkpoints, and those that the user went back from, give up their names but are kept."""
    for later in run_folder.checkpoint_steps(folder):
        if later > step:
            path = run_folder.checkpoint_path(folder, later)
            logger.info("Renamed %s to %s", path, durable.set_aside(path).name)


def follow_stored_course(course: Course, stored: Course, run: Run[Any], is_branch: bool) -> None:
    """Refuses what would change the course, by name, and keeps the stored global batch on another layout."""
    options = run.options
    known_by_content = course.frozen_models.keys() & stored.frozen_models.keys()
    changes = [
        f"--{name} {getattr(options, name, '')} holds other weights than it did when the run began"
        for name in sorted(known_by_content)
        if course.frozen_models[name] != stored.frozen_models[name]
    ]
    for name, value in course.options.items():
        before = stored.options.get(name, default_of(fields_of(options)[name]))  # options newer than the run
        if value == before or name in known_by_content or (name == "model" and _was_moved(before, value)):
            continue
        if is_branch and name in FREE_IN_A_BRANCH:
            logger.info("--%s changes from %s to %s", name, before, value)
        else:
            changes.append(f"--{name} was {before}, now {value}")

    per_device = options.per_device_train_batch_size
    if per_device and stored.global_batch_size and course.global_batch_size != stored.global_batch_size:
        if course.micro_batches == stored.micro_batches and per_device != stored.per_device_batch_size:
            changes.append(f"--per_device_train_batch_size {per_device} makes another global batch")
        else:
            needed = math.ceil(stored.global_batch_size / (per_device * run.world.size))
            options.gradient_accumulation_steps = max(options.gradient_accumulation_steps, needed)
            course.global_batch_size = stored.global_batch_size
            logger.info("Keeping the run's global batch of %d examples on this layout", stored.global_batch_size)
    for name in ("global_batch_size", "global_batch_tokens"):
        if getattr(course, name) != getattr(stored, name):
            changes.append(f"--{name} was {getattr(stored, name)}, now {getattr(course, name)}")
    if course.train_data != stored.train_data and not changes:
        changes.append("--train_data now gives other examples")
    if changes:
        raise UserError(
            f"the run cannot go on as it began: {'; '.join(changes)}. Undo that, or start anew in another --output_dir"
        )


def _was_moved(before: str | None, now: str | None) -> bool:
    if not (before and now and Path(before).is_absolute()):
        return False
    return not Path(before).exists() and Path(before).name == Path(now).name
