"""Evaluation over a whole split: every example once, whatever the layout."""

import itertools
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from training.batch_plan import Layout
from training.engine import Engine
from training.loader import EVALUATION_EPOCH, load_steps
from training.step import complete_batch, seed_torch
from training.task import Split, Task
from training.totals import Totals, with_total_loss


def evaluate(engine: Engine, task: Task, split: Split, interrupted: Callable[[], bool]) -> dict[str, float] | None:
    """The `eval_` metrics, or None if `interrupted` (asked on all ranks between passes) said to give up."""
    options, world = engine.options, engine.world
    pass_size = options.per_device_eval_batch_size * world.size
    passes = range(math.ceil(len(split.lengths) / pass_size))
    examples_of = partial(_examples_of, pass_size, len(split.lengths))
    layout = Layout(world.size, max_tokens=options.max_tokens_per_device)
    for buffer in engine.buffers().values():
        world.copy_from_main(buffer)  # each rank has its own running statistics; rank 0's are the ones exported
    seed_torch(0, 0, world.rank)

    totals = Totals()
    records: list[tuple[int, Any]] = []
    engine.wrapped.eval()
    try:
        with closing(load_steps(task, split, examples_of, passes, layout, options, world)) as loader:
            for micro_batches in loader:
                if interrupted():
                    return None
                for micro_batch in micro_batches:
                    micro_batch = complete_batch(engine, task, micro_batch)
                    batch = micro_batch.to(world.device)
                    sums = engine.call(task.compute_loss, batch)
                    totals.add_sums(sums if micro_batch.examples else {name: 0 * sums[name] for name in sums})
                    totals.add_counts(micro_batch.counts)
                    if task.predict:
                        records.extend(zip(micro_batch.examples, engine.call(task.predict, batch), strict=False))
    finally:
        engine.wrapped.train()

    totals.counts = world.sum(totals.counts)
    metrics = with_total_loss(totals.means(world), task.loss_weights)
    if task.score:
        in_order = sorted(itertools.chain(*world.gather(records)), key=lambda pair: pair[0])
        metrics.update(task.score([record for _, record in in_order]))
    return {f"eval_{name}": value for name, value in metrics.items()}


def _examples_of(pass_size: int, total: int, index: int) -> tuple[int, np.ndarray]:
    return EVALUATION_EPOCH, np.arange(index * pass_size, min((index + 1) * pass_size, total))
