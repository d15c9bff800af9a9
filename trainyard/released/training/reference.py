import logging
from collections.abc import Callable
from typing import Any

from training.batch_plan import BatchPlan
from training.engine import Engine
from training.run import Run
from training.setup import Setup
from training.step_hooks import without_shorthands
from training.task import Task

logger = logging.getLogger(__name__)


def with_reference(run: Run[Any], task: Task, plan: BatchPlan | None, build_engine: Callable[[], Engine]) -> Engine:
    task = without_shorthands(task)
    setup = Setup(run, task, plan, build_engine)
    if task.before_training:
        task.before_training(setup)
    return setup.engine
