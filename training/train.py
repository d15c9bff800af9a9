"""A script's last call: checks the task against the run folder, builds the model and runs the loop."""

import logging
import math
from contextlib import closing, nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import yaml

from training import cpu_tuning, hub, memory_estimate
from training.batch_plan import BatchPlan
from training.checkpoint import Checkpoint, load_checkpoint
from training.compiling import compile_model, decide_on_compiling, warm_up
from training.engine import Engine, OwnOptimizerEngine, ReplicatedEngine
from training.evaluation import evaluate
from training.host_memory import local_world_size
from training.loop import Loop
from training.reference import with_reference
from training.reporting import Reporter
from training.resume import (
    Course,
    Progress,
    course_of,
    find_checkpoint,
    follow_stored_course,
    has_started_from,
    set_aside_later_checkpoints,
)
from training.run import Run
from training.saving import Saver
from training.starting_weights import StartingWeights
from training.step import seed_torch
from training.stopping import REASONS
from training.task import Task
from training.token_limit import find_token_limit
from training.zero_engine import ShardedEngine, StageZeroEngine
from trainyard import durable, run_folder
from trainyard.errors import UserError

logger = logging.getLogger(__name__)


def train(run: Run[Any], task: Task) -> None:
    # cuDNN plans its attention anew for each shape, which takes longer than the step when shapes vary.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if run.options.prepare_only:
        _describe_run(run, task, asdict(run.options))
        _log_first_example(task)
        _log_memory_estimate(run, task)
        _end(run, f"the data is ready; see {run.path / run_folder.DATA_REPORT}")
    elif run.options.eval_only:
        _evaluate_only(run, task)
    else:
        _train(run, task)


def _log_first_example(task: Task) -> None:
    split = task.train or task.eval
    assert split is not None
    row = split.rows[0]
    lines = [
        f"\n  {name} {list(value.shape)}: {' '.join(f'{item:.6g}' for item in value.flatten()[:12].tolist())}"
        + " ..." * (value.numel() > 12)
        for name, value in task.collate([row], [np.random.default_rng(0)]).items()
        if isinstance(value, torch.Tensor)
    ]
    if lines:
        logger.info("%s, as the model gets it:%s", row.get("id", "The first example"), "".join(lines))


def _log_memory_estimate(run: Run[Any], task: Task) -> None:
    if task.skeleton is not None:
        size = memory_estimate.ModelSize.of(task.skeleton())
        logger.info(
            "%s", memory_estimate.describe(size, run.options, run.deepspeed, run.world.size, local_world_size())
        )


def _train(run: Run[Any], task: Task) -> None:
    options, folder = run.options, run.folder
    assert task.train is not None
    if options.load_best_model_at_end and task.eval is None:
        raise UserError("--load_best_model_at_end needs evaluation data")
    course = course_of(options, task, run.world.size)
    finished = run.on_main(lambda: folder.finished)
    if (
        finished
        and course.started_from
        and not has_started_from(finished["started_from"], course.started_from, run.path)
    ):
        finished = None  # the user goes back to a checkpoint of their choice
    checkpoint = None if finished else find_checkpoint(run)
    is_branch = checkpoint is not None and checkpoint.path.parent != run.path
    stored = Course(**checkpoint.state["course"]) if checkpoint else Course(**finished) if finished else None
    if stored:
        follow_stored_course(course, stored, run, is_branch)
    plan = BatchPlan(task.train.lengths, options.seed, course.global_batch_size, course.global_batch_tokens)
    course.total_steps = plan.steps_in(options.num_train_epochs) if options.max_steps is None else options.max_steps
    if stored and not is_branch:
        _check_length(course.total_steps, stored.total_steps)
    repository = run.on_main(lambda: hub.create_repository(options)) if options.push_to_hub else None

    if finished and finished["total_steps"] == course.total_steps and not _wants_other_final(run, task):
        if repository and folder.record.get("uploaded_to") != repository:
            run.on_main(lambda: hub.upload(repository, run.path / run_folder.FINAL, course.total_steps))
            folder.update_record(uploaded_to=repository)
        run.on_main(lambda: durable.write_json(run.path / run_folder.DATA_REPORT, task.data_report))
        _end(run, f"the run is already finished; its model is in {run.path / run_folder.FINAL}")
        return
    checkpoint = find_checkpoint(run) if finished else checkpoint
    if checkpoint is None and (run.path / run_folder.FINAL).exists():
        raise UserError(f"{run.path} has no checkpoint to go on from. Train from its final/ with --model, elsewhere")
    progress = run.on_main(lambda: _starting_progress(checkpoint, course, is_branch))

    # Every check has passed: from here on the folder changes.
    folder.update_record(finished=None, uploaded_to=None)
    folder.update_status(state="running", step=progress.step, max_steps=course.total_steps)
    config = {**asdict(options), "global_batch_size": course.global_batch_size, "per_device_train_batch_size": None}
    _describe_run(run, task, config)
    run.on_main(lambda: set_aside_later_checkpoints(run.path, progress.step))
    run.total_steps = course.total_steps
    options.lr_decay_steps = options.lr_decay_steps or [*map(plan.steps_in, options.lr_decay_epochs)]
    run.compiles = decide_on_compiling(run, task, plan, progress)
    # A reference pass may ask the model as it started, also in a resumed run.
    skips_stored_weights = checkpoint is not None and task.reference is None
    engine = with_reference(run, task, plan, lambda: _build_engine(run, task, resumes=skips_stored_weights))
    if checkpoint:
        load_checkpoint(checkpoint, engine, progress.updates, run.watchdog.beat)
        engine.restore_loss_scaler(progress.loss_scaler)
        logger.info("Resuming from %s", checkpoint.path)
    batch = (
        f"{course.global_batch_size} examples" if course.global_batch_size else f"{course.global_batch_tokens} tokens"
    )
    logger.info("%d steps of up to %s, over %d examples", course.total_steps, batch, len(task.train.lengths))
    max_tokens = options.token_limit
    if progress.step < course.total_steps:  # otherwise only the export is left to do
        if options.max_tokens_per_device == "auto":
            max_tokens = find_token_limit(engine, task, course, progress)
        if run.compiles:
            warm_up(engine, task, plan, max_tokens, progress.step + 1)
        run.watchdog.beat()

    saver = Saver(run, task, engine, course, progress, repository)
    with _reporter(run, config, range(progress.step, course.total_steps), progress.evaluated_step) as reporter:
        stopped_by = Loop(run, task, engine, plan, course.total_steps, progress, saver, reporter, max_tokens).run()
    if stopped_by:
        _end(run, f"stopped at step {progress.step} by {stopped_by}; the same command goes on from there", stopped_by)
        return
    saver.export_final()
    made_with = {"final_is_best": options.load_best_model_at_end, "export_settings": task.export_settings}
    folder.update_record(finished=asdict(course), uploaded_to=repository, **made_with)
    _end(run, f"finished after {progress.step} steps")


def _wants_other_final(run: Run[Any], task: Task) -> bool:
    made_with = (run.folder.record.get("final_is_best"), run.folder.record.get("export_settings", {}))
    return made_with != (run.options.load_best_model_at_end, task.export_settings)


def _check_length(total_steps: int, stored_steps: int) -> None:
    if total_steps < stored_steps:
        raise UserError(
            f"--max_steps or --num_train_epochs now gives {total_steps} steps, but the run was planned for "
            f"{stored_steps}. To end early, use --stop_at_step"
        )
    if total_steps > stored_steps:
        logger.info("The run grows from %d to %d steps; the schedule is recomputed", stored_steps, total_steps)


def _starting_progress(checkpoint: Checkpoint | None, course: Course, is_branch: bool) -> Progress:
    if checkpoint is None:
        return Progress()
    progress, stored = Progress(**checkpoint.state["progress"]), Course(**checkpoint.state["course"])
    if progress.step > course.total_steps:
        raise UserError(f"{checkpoint.path} is past the {course.total_steps} steps of --max_steps or the epochs")
    if is_branch or (stored.eval_data, stored.best_metric) != (course.eval_data, course.best_metric):
        progress.forget_best()
    if stored.eval_data != course.eval_data:
        progress.last_evaluation = {}
    if progress.best_step and not run_folder.checkpoint_path(checkpoint.path.parent, progress.best_step).is_dir():
        logger.warning("checkpoint-%d was the best, but is gone; only later steps compete", progress.best_step)
        progress.forget_best()
    return progress


def _evaluate_only(run: Run[Any], task: Task) -> None:
    if task.eval is None:
        raise UserError("--eval_only needs --eval_data")
    _describe_run(run, task, asdict(run.options))
    run.compiles = bool(run.options.torch_compile)
    engine = with_reference(run, task, None, lambda: _build_engine(run, task))
    reason = 0

    def interrupted() -> bool:
        nonlocal reason
        run.watchdog.beat()
        reason = int(run.world.max([run.stop.pending()])[0])
        return bool(reason)

    with _reporter(run, asdict(run.options), range(0), evaluated_step=-1) as reporter:
        metrics = evaluate(engine, task, task.eval, interrupted)
        if reporter and metrics:
            reporter.record(0, metrics)
    _end(run, "evaluated" if metrics else f"stopped by {REASONS[reason]}", REASONS[reason] or None)


def _describe_run(run: Run[Any], task: Task, config: dict[str, Any]) -> None:
    if config["warmup_ratio"] is not None:
        config = {**config, "warmup_steps": None}  # the file must not set both

    def write() -> None:
        durable.write_text(run.path / run_folder.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        durable.write_json(run.path / run_folder.DATA_REPORT, task.data_report)

    run.on_main(write)


def _build_engine(run: Run[Any], task: Task, resumes: bool = False) -> Engine:
    options, world, rule = run.options, run.world, task.update_rule
    seed_torch(options.seed)
    model = task.build_model().train()
    if run.compiles:
        compile_model(run, task, model)
    run.watchdog.beat()
    if world.device.type == "cpu" and options.cpu_tuning:
        cpu_tuning.keep_freed_memory()
        cpu_tuning.use_onednn_on_amd()
    start = StartingWeights(world, task.stored_weight, resumes)
    engine: Engine
    if run.deepspeed is None:
        engine = (OwnOptimizerEngine if rule.optimizer else ReplicatedEngine)(model, options, world, rule, start=start)
    else:
        assert rule.optimizer is None, "the script must refuse this"
        engine_class = ShardedEngine if run.deepspeed.stage else StageZeroEngine
        engine = engine_class(model, options, world, rule, run.engine_config(), start=start)
    run.folder.update_status(world_size=world.size, zero_stage=engine.zero_stage, precision=options.precision)
    logger.info(
        "%s trainable parameters; %d process(es) on %s, %s, %s",
        f"{sum(map(math.prod, engine.shapes.values())):,}",
        world.size,
        world.device.type,
        options.precision,
        f"ZeRO-{engine.zero_stage}" if run.deepspeed else "DDP" if world.size > 1 else "no wrapper",
    )
    return engine


def _reporter(run: Run[Any], config: dict[str, Any], steps: range, evaluated_step: int) -> Any:
    if not run.world.is_main:
        return nullcontext()
    return closing(Reporter(run.folder, run.options.report_to, config, steps, evaluated_step))


def _end(run: Run[Any], message: str, stopped_by: str | None = None) -> None:
    run.stop.honoured(stopped_by)
    run.folder.update_status(state="stopped" if stopped_by else "finished", message=message, stopped_by=stopped_by)
    logger.info("%s", message[0].upper() + message[1:])
