"""Asks the untrained model about each example once, and keeps its answers in the run folder."""

import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from training.batch_plan import BatchPlan
from training.command_line import fields_of
from training.engine import Caller, Engine
from training.folder import Ending
from training.loader import load_passes
from training.resume import FREE_IN_A_BRANCH
from training.run import Run
from training.stopping import REASONS
from training.task import Split, Task
from trainyard import durable, run_folder
from trainyard.errors import ExplainedError

logger = logging.getLogger(__name__)
_SAVE_SECONDS = 60


@dataclass
class _WithReference:
    rows: Any
    table: np.ndarray

    def __getitem__(self, position: int) -> dict[str, Any]:
        return {**self.rows[position], "reference": self.table[position]}


def with_reference(run: Run[Any], task: Task, plan: BatchPlan | None, build_engine: Callable[[], Engine]) -> Engine:
    """Completes the task's rows, and builds the engine before or after, as the reference model allows."""
    if task.reference is None:
        return build_engine()
    splits = [(task.eval, np.arange(len(task.eval.lengths)))] if task.eval else []
    if task.train and plan:  # a run shorter than an epoch does not need them all
        steps = range(1, min(run.total_steps, plan.steps_in(1)) + 1)
        splits.append((task.train, np.unique([example for step in steps for example in plan.examples(step)[1]])))
    tables = [_Table(run, task, split, examples.astype(int)) for split, examples in splits]

    engine = None if task.reference.build_model else build_engine()
    if any(len(table.missing) for table in tables):
        model = engine.wrapped if engine else _other_model(run, task)
        model.eval()
        for table in tables:
            table.fill(model)
        model.train()
        del model
    for (split, _), table in zip(splits, tables, strict=True):
        split.rows = _WithReference(split.rows, table.values)
    return engine or build_engine()


def _other_model(run: Run[Any], task: Task) -> Caller:
    assert task.reference and task.reference.build_model
    return Caller(task.reference.build_model().to(run.world.device), run.world.device, run.options.precision)


class _Table:
    """NaN stands for an example that has not been asked about yet."""

    def __init__(self, run: Run[Any], task: Task, split: Split, examples: np.ndarray) -> None:
        assert task.reference is not None
        self._run, self._task, self._split, self._compute = run, task, split, task.reference.compute
        options, fields = asdict(run.options), fields_of(run.options)
        course = {
            name: options[name] for name in fields.keys() - FREE_IN_A_BRANCH if fields[name].metadata["sets_course"]
        }
        key = json.dumps([split.fingerprint, task.reference.identity, course], sort_keys=True)
        self._path = run.path / run_folder.REFERENCE / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"
        shape = (len(split.lengths), task.reference.width)
        self.values = run.on_main(lambda: _read(self._path, shape))
        self.missing = examples[np.isnan(self.values[examples, 0])]

    def fill(self, model: Any) -> None:
        run, world = self._run, self._run.world
        if not len(self.missing):
            return
        logger.info("Asking the reference model about %d examples", len(self.missing))
        done, saved_at = 0, time.monotonic()
        with closing(load_passes(self._task, self._split, self.missing, run.options, world)) as passes, torch.no_grad():
            for micro_batches in passes:
                own = [
                    (batch.examples, model(self._compute, batch.to(world.device)).tolist()) for batch in micro_batches
                ]
                for examples, values in itertools.chain(*world.gather(own)):
                    if examples and not np.isfinite(values).all():
                        names = ", ".join(str(self._split.rows[example].get("id", example)) for example in examples)
                        raise ExplainedError(f"the reference model gives NaN or Inf on one of {names}")
                    self.values[examples] = np.array(values)[: len(examples)]
                    done += len(examples)
                run.watchdog.beat()
                reason, is_due = world.max([run.stop.pending(), time.monotonic() - saved_at > _SAVE_SECONDS])
                if reason or is_due or done == len(self.missing):
                    run.on_main(self._write)
                    logger.info("%d of %d are saved in %s", done, len(self.missing), self._path)
                    saved_at = time.monotonic()
                if reason:
                    cause = REASONS[int(reason)]
                    run.stop.honoured(cause)
                    run.leave(Ending("stopped", f"stopped by {cause} in the reference pass, which resumes", 0, cause))

    def _write(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with durable.new_file(self._path) as draft, draft.open("wb") as file:
            np.save(file, self.values)


def _read(path: Path, shape: tuple[int, int]) -> np.ndarray:
    try:
        return np.load(path).reshape(shape)
    except (OSError, ValueError, EOFError):
        return np.full(shape, np.nan, dtype=np.float32)
