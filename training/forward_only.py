"""The pass on which the self-check rides: a step's forward passes, which keep no activations and leave no trace."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from training.batch_plan import Layout
from training.engines.engine import Engine
from training.loader import collate_examples
from training.step import rehearse
from training.task import Batch, Loss, MicroBatch, Task
from training.trainer import StepEnded, Trainer


def short_micro_batch(task: Task, examples: np.ndarray, layout: Layout, seed: int) -> MicroBatch:
    """The shortest and the median example of a step's first micro-batch. Two show whether rows are kept apart."""
    assert task.train is not None
    lengths = task.train.lengths
    by_length = sorted(layout.deal(examples, lengths)[0][0], key=lambda example: lengths[example])
    chosen = sorted({by_length[0], by_length[len(by_length) // 2]})
    return collate_examples(task, task.train, chosen, seed, epoch=0)


def forward_passes_of_step(engine: Engine, task: Task, micro_batch: MicroBatch, step: int) -> Callable[[], None]:
    """What it returns leaves the weights and the running statistics as they were."""

    def forward_pass() -> None:
        buffers_before = {name: buffer.clone() for name, buffer in engine.buffers().items()}
        rehearse(engine, task, micro_batch, step, _ForwardOnly)
        for name, buffer in engine.buffers().items():
            buffer.copy_(buffers_before[name])

    return forward_pass


class _ForwardOnly(Trainer):
    """Rehearses a step without its backward passes."""

    def update(self, loss: Loss, micro_batches: list[MicroBatch], network: str | None = None) -> None:
        if network not in self._started_networks:
            self._started_networks.add(network)
            with self._engine.training_only(network):
                self.no_grad(partial(_as_in_training, loss), micro_batches[0])

    def backward(self, loss: Loss, micro_batches: list[MicroBatch], network: str | None = None) -> None:
        self.update(loss, micro_batches, network)
        raise StepEnded  # what follows would ask for the gradients


def _as_in_training(loss: Loss, model: Any, batch: Batch) -> None:
    """Each tensor needs a gradient where it does in training, but no activation is kept."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _tensor: None, _end_the_pass):
        loss(model, batch)


def _end_the_pass(_nothing: None) -> NoReturn:
    """A loss that takes a gradient itself, as a gradient penalty does, is checked up to there."""
    raise StepEnded
