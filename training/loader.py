"""Builds this rank's micro-batches, step by step, ahead of time if there are workers."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from training.batch_plan import Layout
from training.options import TrainingOptions
from training.task import Batch, Split, Task
from training.world import World
from trainyard.signals import stop_signals_blocked

EVALUATION_EPOCH = -1


@dataclass
class MicroBatch:
    batch: Batch
    examples: list[int]
    """Empty for a dummy, which runs the model so that ranks stay in step, and counts for nothing."""

    def pin_memory(self) -> "MicroBatch":
        return MicroBatch(_map_tensors(self.batch, torch.Tensor.pin_memory), self.examples)

    def to(self, device: torch.device) -> Batch:
        return _map_tensors(self.batch, lambda tensor: tensor.to(device, non_blocking=True))

    @property
    def counts(self) -> dict[str, float]:
        return {name: float(count) if self.examples else 0.0 for name, count in self.batch["counts"].items()}


@dataclass
class _Steps(Dataset[list[MicroBatch]]):
    split: Split
    collate: Callable[..., Batch]
    examples_of: Callable[[int], tuple[int, np.ndarray]]
    layout: Layout
    rank: int
    seed: int
    augment: Callable[..., dict[str, Any]] | None = None

    def __getitem__(self, step: int) -> list[MicroBatch]:
        epoch, examples = self.examples_of(step)
        shortest = int(examples[self.split.lengths[examples].argmin()])
        micro_batches = self.layout.deal(examples, self.split.lengths)[self.rank]
        return [MicroBatch(self._collate(chosen or [shortest], epoch), chosen) for chosen in micro_batches]

    def _collate(self, examples: list[int], epoch: int) -> Batch:
        key = [0, 0] if epoch == EVALUATION_EPOCH else [self.seed, epoch + 1]
        generators = [np.random.default_rng([*key, example]) for example in examples]
        fetch_many = getattr(self.split.rows, "__getitems__", None)
        rows = fetch_many(examples) if fetch_many else [self.split.rows[example] for example in examples]
        if self.augment and epoch != EVALUATION_EPOCH:
            rows = list(map(self.augment, rows, generators))
        return self.collate(rows, generators)


def load_steps(
    task: Task,
    split: Split,
    examples_of: Callable[[int], tuple[int, np.ndarray]],
    steps: Sequence[int],
    layout: Layout,
    options: TrainingOptions,
    world: World,
) -> Generator[list[MicroBatch], None, None]:
    loader = DataLoader(
        _Steps(split, task.collate, examples_of, layout, world.rank, options.seed, task.augment),
        sampler=steps,
        batch_size=None,
        collate_fn=list,
        num_workers=options.dataloader_num_workers or 0,
        pin_memory=options.dataloader_pin_memory and world.device.type == "cuda",
    )
    # Schedulers signal every process of a job. Workers inherit this mask, so they live until the save is done.
    with stop_signals_blocked():
        iterator = iter(loader)
    yield from iterator


def load_passes(
    task: Task, split: Split, examples: np.ndarray, options: TrainingOptions, world: World
) -> Generator[list[MicroBatch], None, None]:
    """Each of the examples once, in order, in batches of the evaluation's size."""
    size = options.per_device_eval_batch_size * world.size
    layout = Layout(world.size, max_tokens=options.token_limit)
    starts = range(0, len(examples), size)
    return load_steps(task, split, partial(_pass_from, examples, size), starts, layout, options, world)


def _pass_from(examples: np.ndarray, size: int, start: int) -> tuple[int, np.ndarray]:
    return EVALUATION_EPOCH, examples[start : start + size]


def _map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(item, function) for item in value]
    return value
