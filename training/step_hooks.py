"""The shorthand fields of a `Task`, written out as a script would write them itself.

- `before_step(model, batch)` completes each micro-batch without gradients, in training and in evaluation.
  `batch["step"]` is the step's number, or None outside training.
- `pools` then replaces the numbers in `batch["pooled"]` by their sums over the step, or over the evaluation set.
- `passes_per_step` and `updates_per_pass` make a step several updates on the same examples.
- `reference` gives each row numbers from the untrained model.
- `update_rule.prune(step, weights, gradients)` gives masks of what to keep after each update.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from training.loader import MicroBatch
from training.setup import Setup
from training.task import Reference, Task, Weights
from training.trainer import Trainer, split_into


def without_shorthands(task: Task) -> Task:
    """The same task, with `step`, `prepare_evaluation` and `before_training` in the place of its shorthands."""
    has_step_shorthands = task.before_step or task.pools or task.passes_per_step > 1 or task.updates_per_pass > 1
    if has_step_shorthands:
        if task.step or task.prepare_evaluation:
            raise ValueError("a task with a step of its own takes no before_step, pools, passes or updates_per_pass")
        task = replace(
            task,
            step=partial(_step, task),
            prepare_evaluation=partial(_complete, task),
            minibatches=task.updates_per_pass,
            before_step=None,
            pools=False,
            passes_per_step=1,
            updates_per_pass=1,
        )
    if task.reference:
        if task.before_training:
            raise ValueError("a task with before_training takes no reference: call setup.add_column there")
        task = replace(task, before_training=partial(_reference_pass, task.reference), reference=None)
    if task.update_rule.prune:
        pruning = partial(_apply_gradients_and_prune, task.update_rule.prune)
        task = replace(task, update_rule=replace(task.update_rule, apply_gradients=pruning, prune=None))
    return task


def _step(task: Task, trainer: Trainer, micro_batches: list[MicroBatch]) -> None:
    completed = list(_complete(task, trainer, micro_batches))
    for _ in range(task.passes_per_step):
        for minibatch in split_into(completed, task.updates_per_pass):
            trainer.update(task.compute_loss, minibatch)


def _complete(task: Task, trainer: Trainer, micro_batches: Iterable[MicroBatch]) -> Iterable[MicroBatch]:
    completed = (_call_before_step(task, trainer, micro_batch) for micro_batch in micro_batches)
    if not task.pools:
        return completed
    pooled = list(completed)
    sums = trainer.sum(lambda micro_batch: micro_batch.batch["pooled"], pooled)
    for micro_batch in pooled:
        micro_batch.batch["pooled"] = sums
    return pooled


def _call_before_step(task: Task, trainer: Trainer, micro_batch: MicroBatch) -> MicroBatch:
    if task.before_step is None:
        return micro_batch
    step = trainer.step if trainer.mode == "training" else None
    return trainer.map(task.before_step, MicroBatch({**micro_batch.batch, "step": step}, micro_batch.examples))


def _reference_pass(reference: Reference, setup: Setup) -> None:
    setup.add_column("reference", reference.compute, reference.width, reference.identity, reference.build_model)


def _apply_gradients_and_prune(prune: Callable[[int, Weights, Weights], Weights], trainer: Trainer) -> None:
    weights = {name: trainer.weight(name) for name in trainer.parameter_names}
    gradients = {name: trainer.gradient(name) for name in trainer.parameter_names}
    trainer.apply_gradients()
    for name, keep in prune(trainer.step, weights, gradients).items():
        trainer.set_weight(name, trainer.weight(name) * keep)
