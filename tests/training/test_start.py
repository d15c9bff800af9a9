"""`decide_start` is a pure function: these tests give it facts, and no folder exists."""

import copy
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from training.checkpoints.history import History
from training.checkpoints.start import decide_start
from training.options import TrainingOptions
from training.task import Split, Task
from trainyard.errors import UserError

FOLDER = Path("/nowhere/run")
TASK = Task(Split([], np.full(40, 3), "content"), None, {}, None, None, None, None)


def history_at(step, options, world_size):
    spec = decide_start(options, TASK, world_size, History(FOLDER)).spec
    state = {"course": dataclasses.asdict(spec), "progress": {"step": step}}
    checkpoint = SimpleNamespace(path=FOLDER / f"checkpoint-{step}", state=state)
    return History(FOLDER, checkpoint_steps=(step,), newest=checkpoint)


def test_a_new_run_starts_at_zero_and_the_answer_is_frozen():
    start = decide_start(TrainingOptions(global_batch_size=8, num_train_epochs=2), TASK, 1, History(FOLDER))
    assert (start.checkpoint, start.progress.step, start.spec.total_steps, start.is_finished) == (None, 0, 10, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        start.accumulation = 2


def test_fewer_processes_accumulate_more_and_the_options_stay_as_they_were():
    options = TrainingOptions(per_device_train_batch_size=2)
    before = copy.deepcopy(options)
    start = decide_start(options, TASK, 1, history_at(3, options, world_size=4))
    assert (start.progress.step, start.spec.global_batch_size, start.accumulation) == (3, 8, 4)
    assert options == before


def test_a_finished_run_goes_on_only_if_it_has_grown():
    history = history_at(5, TrainingOptions(max_steps=5), world_size=1)
    finished = decide_start(TrainingOptions(max_steps=5), TASK, 1, history).spec
    history = dataclasses.replace(history, finished=finished, final_is_best=False, has_final=True)
    assert decide_start(TrainingOptions(max_steps=5), TASK, 1, history).is_finished

    grown = decide_start(TrainingOptions(max_steps=8), TASK, 1, history)
    assert not grown.is_finished and grown.checkpoint is history.newest
    with pytest.raises(UserError, match="--seed"):
        decide_start(TrainingOptions(max_steps=5, seed=1), TASK, 1, history)
