"""Evaluation over a whole split. Every example counts once, on any layout."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import numpy as np

from training.engines.engine import Engine
from training.engines.seeding import seed_torch
from training.loader import load_passes
from training.reports.loss_checks import check_sums
from training.reports.totals import Totals, with_total_loss
from training.run import Run
from training.task import MicroBatch, Split, Task, Weights
from training.trainer import StepEnded, Trainer


def evaluate(
    engine: Engine, task: Task, split: Split, interrupted: Callable[[], bool], max_tokens: int | None = None
) -> dict[str, float] | None:
    """Returns the `eval_` metrics, or None if it gave up because `interrupted()` said so between two micro-batches."""
    world = engine.world
    for buffer in engine.buffers().values():
        world.copy_from_main(buffer)  # each rank has its own running statistics, and rank 0's are the ones exported
    seed_torch(0, 0, world.rank)

    def give_up_if_interrupted() -> None:
        if interrupted():
            raise StepEnded

    trainer = Trainer(engine, task, "evaluation", before_call=give_up_if_interrupted)
    examples = np.arange(len(split.lengths))
    engine.wrapped.eval()
    try:
        with closing(load_passes(task, split, examples, engine.options, world, max_tokens)) as passes:
            metrics = _metrics(trainer, task, itertools.chain.from_iterable(passes))
    except StepEnded:
        return None
    finally:
        engine.wrapped.train()
    return _with_prefix(metrics)


def rehearse_evaluation(engine: Engine, task: Task, micro_batch: MicroBatch) -> None:
    """Makes the calls that evaluating this micro-batch would, and keeps nothing."""
    trainer = Trainer(engine, task, "rehearsal")
    engine.wrapped.eval()
    for completed in task.prepare_evaluation(trainer, [micro_batch]) if task.prepare_evaluation else [micro_batch]:
        trainer.no_grad(task.compute_loss, completed)
    engine.wrapped.train()


def measure(run: Run[Any], task: Task, weights: Weights) -> dict[str, float]:
    """The `eval_` metrics of `Task.measure`, on all ranks. Only rank 0 needs to have the `weights`."""
    measure_weights = task.measure
    if measure_weights is None:
        return {}
    return _with_prefix(run.on_main(lambda: measure_weights(weights)))


def _metrics(trainer: Trainer, task: Task, micro_batches: Iterable[MicroBatch]) -> dict[str, float]:
    if task.prepare_evaluation:
        micro_batches = task.prepare_evaluation(trainer, micro_batches)

    totals = Totals()
    records: list[tuple[int, Any]] = []  # each with the position of its example
    for micro_batch in micro_batches:
        if task.assess:
            sums, predictions = trainer.no_grad(task.assess, micro_batch)
            records.extend(zip(micro_batch.examples, predictions, strict=False))  # a dummy has no examples
        else:
            sums = trainer.no_grad(task.compute_loss, micro_batch)
        check_sums(sums, micro_batch.counts, task)
        if not micro_batch.examples:
            sums = {name: 0 * value for name, value in sums.items()}
        totals.add_sums(sums)
        totals.add_counts(micro_batch.counts)

    world = trainer.world
    totals.counts = world.sum(totals.counts)
    metrics = with_total_loss(totals.means(world), task.loss_weights)
    if task.score:
        in_order = sorted(itertools.chain(*world.gather(records)), key=lambda pair: pair[0])
        metrics.update(task.score([record for _, record in in_order]))
    return metrics


def _with_prefix(metrics: dict[str, float]) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in metrics.items()}
