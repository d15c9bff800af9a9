"""Evaluation over a whole split: every example once, whatever the layout."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import numpy as np

from training.engine import Engine
from training.loader import MicroBatch, load_passes
from training.step import complete_batch, pool, seed_torch
from training.task import Split, Task
from training.totals import Totals, with_total_loss


def evaluate(
    engine: Engine, task: Task, split: Split, interrupted: Callable[[], bool], max_tokens: int | None = None
) -> dict[str, float] | None:
    """The `eval_` metrics, or None if `interrupted` (asked on all ranks between micro-batches) said to give up."""
    world = engine.world
    for buffer in engine.buffers().values():
        world.copy_from_main(buffer)  # each rank has its own running statistics; rank 0's are the ones exported
    seed_torch(0, 0, world.rank)

    totals = Totals()
    records: list[tuple[int, Any]] = []
    engine.wrapped.eval()
    try:
        examples = np.arange(len(split.lengths))
        with closing(load_passes(task, split, examples, engine.options, world, max_tokens)) as passes:
            completed: Iterable[MicroBatch] = (
                complete_batch(engine, task, micro_batch, None)
                for micro_batches in passes
                for micro_batch in micro_batches
            )
            if task.pools:
                completed = list(itertools.takewhile(lambda _: not interrupted(), completed))
                if interrupted():
                    return None
                pool(completed, world)
            for micro_batch in completed:
                if interrupted():
                    return None
                batch = micro_batch.to(world.device)
                if task.assess:
                    sums, predictions = engine.call(task.assess, batch)
                else:
                    sums, predictions = engine.call(task.compute_loss, batch), []
                totals.add_sums(sums if micro_batch.examples else {name: 0 * sums[name] for name in sums})
                totals.add_counts(micro_batch.counts)
                records.extend(zip(micro_batch.examples, predictions, strict=False))
    finally:
        engine.wrapped.train()

    totals.counts = world.sum(totals.counts)
    metrics = with_total_loss(totals.means(world), task.loss_weights)
    if task.score:
        in_order = sorted(itertools.chain(*world.gather(records)), key=lambda pair: pair[0])
        metrics.update(task.score([record for _, record in in_order]))
    return {f"eval_{name}": value for name, value in metrics.items()}
