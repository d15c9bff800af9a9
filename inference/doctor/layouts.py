"""A few steps under DDP and ZeRO, and through a save and a resume, against a plain loop in one process."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from inference.doctor.report import Finding
from training.batch_plan import Layout
from training.checkpoint_format import open_checkpoint
from training.checkpoints.checkpoint import load_checkpoint, save_checkpoint
from training.engines.engine import Engine, ReplicatedEngine
from training.engines.zero_engine import ShardedEngine, start_deepspeed
from training.launch.deepspeed_config import load_deepspeed_config
from training.launch.world import World
from training.loader import StepBatches, collate_examples
from training.options import TrainingOptions
from training.step import Step
from training.task import Task

_STEPS = 4
_SAVED_STEP = 2
_TOLERANCE = 1e-4  # what docs/guarantees.md promises
Figures = list[float]
"""The loss and the gradient norm of each step in turn."""


class Layouts:
    """Trains in fp32 on all of a small task's examples in every step. Its loss is the sum named "loss"."""

    def __init__(self, task: Task, world: World) -> None:
        assert task.train is not None
        self._task = task
        self._split = task.train
        self._world = world
        self._options = TrainingOptions(precision="fp32", learning_rate=1e-3)
        self._examples = np.arange(len(task.train.lengths))

    def check_zero(self) -> list[Finding]:
        presets: dict[str, str | None] = {"ZeRO-2": "zero2", "ZeRO-3": "zero3"}
        if self._world.size > 1:
            presets["DDP"] = None
        steps = range(1, _STEPS + 1)
        found = {name: self._train(self._engine(preset), steps) for name, preset in presets.items()}
        differences = {name: _largest_difference(figures, self._in_one_process) for name, figures in found.items()}
        listed = ", ".join(f"{name} by {difference:.0e}" for name, difference in differences.items())
        detail = f"over {_STEPS} steps, losses and gradient norms differ from one process's: {listed}"
        return [_finding("zero", detail, max(differences.values()))]

    def check_resume(self, folder: Path) -> list[Finding]:
        """The steps after the resume are right only if Adam's state has come along."""
        path = folder / f"checkpoint-{_SAVED_STEP}"
        sharded = self._engine("zero3")
        figures = self._train(sharded, range(1, _SAVED_STEP + 1))
        save_checkpoint(path, sharded, {"course": {}, "progress": {}}, beat=lambda: None)
        resumed = self._engine(None)
        load_checkpoint(open_checkpoint(path, self._world), resumed, _SAVED_STEP, beat=lambda: None)
        figures += self._train(resumed, range(_SAVED_STEP + 1, _STEPS + 1))
        difference = _largest_difference(figures, self._in_one_process)
        detail = f"saved under ZeRO-3 and resumed without it, a run differs from an unbroken one by {difference:.0e}"
        return [_finding("save_and_resume", detail, difference)]

    def _new_model(self) -> torch.nn.Module:
        torch.manual_seed(self._options.seed)
        return self._task.build_model().train()

    def _engine(self, preset: str | None) -> Engine:
        world = self._world
        deepspeed = load_deepspeed_config(preset)
        if deepspeed is None:
            return ReplicatedEngine(self._new_model(), self._options, world, self._task.update_rule)
        config = deepspeed.for_engine(self._options, world.device.type == "cuda")
        start_deepspeed(config, deepspeed.source, world)
        return ShardedEngine(self._new_model(), self._options, world, self._task.update_rule, config)

    def _train(self, engine: Engine, steps: Sequence[int]) -> Figures:
        world = self._world
        layout = Layout(world.size, accumulation=2)
        batches = StepBatches(
            self._task, self._split, lambda _step: (0, self._examples), layout, world.rank, self._options.seed
        )
        figures = []
        for step in steps:
            result = Step(engine, self._task, step, batches[step]).run(self._options.learning_rate)
            figures += [result.totals.means(world)["loss"], result.grad_norm]
        return figures

    @cached_property
    def _in_one_process(self) -> Figures:
        """With torch alone, and without any of the engines."""
        options = self._options
        device = self._world.device
        model = self._new_model().to(device)
        optimizer = torch.optim.Adam(model.parameters(), options.learning_rate)
        examples = self._examples.tolist()
        batch = collate_examples(self._task, self._split, examples, options.seed, 0).to(device)
        figures = []
        for _ in range(_STEPS):
            loss = self._task.compute_loss(model, batch)["loss"] / batch["counts"]["loss"]
            loss.backward()
            grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            figures += [loss.item(), grad_norm.item()]
        return figures


def _largest_difference(found: Figures, expected: Figures) -> float:
    differences = [abs(ours / theirs - 1) for ours, theirs in zip(found, expected, strict=True)]
    return max(differences) if all(map(math.isfinite, differences)) else math.inf


def _finding(name: str, detail: str, difference: float) -> Finding:
    if difference > _TOLERANCE:
        return Finding(name, "failed", f"{detail}. The limit is {_TOLERANCE:.0e}")
    return Finding(name, "ok", detail, figures={"largest_difference": difference})
