"""One step over a global batch: an optimizer update, or several."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from training.engine import WEIGHT, Engine
from training.loader import MicroBatch
from training.nonfinite import NonFiniteDetector
from training.task import Batch, Sums, Task
from training.totals import Totals
from training.world import World


@dataclass
class StepResult:
    totals: Totals
    """Holds the step's share of the mean over steps: each loss term divided by its count, with a count of one."""
    grad_norm: float
    overflowed: bool
    """Skipped only because the fp16 loss scale was too high."""
    earlier_updates: int = 0
    """In a step of several updates, those before the last. All of them were applied."""

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm)


def seed_torch(*key: int) -> None:
    """Dropout and sampling follow from the key, so no checkpoint needs to hold a random state."""
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]))


def count_locally(micro_batches: Iterable[MicroBatch]) -> dict[str, float]:
    counts: Counter[str] = Counter()
    for micro_batch in micro_batches:
        counts.update(micro_batch.counts)
    return dict(counts)


def complete_batch(engine: Engine, task: Task, micro_batch: MicroBatch, step: int | None) -> MicroBatch:
    if task.before_step is None:
        return micro_batch
    batch = {**micro_batch.to(engine.world.device), "step": step}
    return MicroBatch(engine.call(task.before_step, batch), micro_batch.examples)


def pool(micro_batches: list[MicroBatch], world: World) -> None:
    """Replaces each micro-batch's `pooled` numbers by their sums over all micro-batches of all ranks."""
    real = [micro_batch.batch["pooled"] for micro_batch in micro_batches if micro_batch.examples]
    sums = world.sum({name: sum(float(own[name]) for own in real) for name in micro_batches[0].batch["pooled"]})
    for micro_batch in micro_batches:
        micro_batch.batch["pooled"] = sums


class Step:
    def __init__(self, engine: Engine, task: Task, number: int, micro_batches: list[MicroBatch]) -> None:
        self._engine, self._task, self._number = engine, task, number
        self._key = (engine.options.seed, number, engine.world.rank)
        if task.before_step:
            seed_torch(*self._key, 0)
        self._micro_batches = [complete_batch(engine, task, micro_batch, number) for micro_batch in micro_batches]
        if task.pools:
            pool(self._micro_batches, engine.world)

    def run(self, learning_rate: float) -> StepResult:
        """An update that is not finite ends the step."""
        task, totals = self._task, Totals()
        if start_step := task.update_rule.start_step:
            start_step(self._engine.optimizer, self._number)
        parts = min(task.updates_per_pass, len(self._micro_batches))
        for done in range(parts * task.passes_per_step):
            key = (*self._key, done) if done else self._key
            self._latest = Update(self._engine, task, self._number, key, self._micro_batches[done % parts :: parts])
            result = self._latest.run(learning_rate)
            totals.add_sums(result.totals.sums)
            totals.add_counts(result.totals.counts)
            if not result.applied:
                break
        return StepResult(totals, result.grad_norm, result.overflowed, earlier_updates=done)

    def diagnose(self) -> list[tuple[str, list[int]]]:
        return self._latest.diagnose()

    def flops(self) -> float:
        """Of this rank's part of the step. Dummies count for nothing."""
        task = self._task
        if task.flops is None:
            return 0.0
        one_pass = sum(task.flops(micro_batch.batch) for micro_batch in self._micro_batches if micro_batch.examples)
        return one_pass * task.passes_per_step


def rehearse(engine: Engine, task: Task, micro_batch: MicroBatch, step: int) -> None:
    """Runs a micro-batch forward and backward as training would, and leaves no trace in the model or the optimizer."""
    key = (engine.options.seed, 0, engine.world.rank)
    seed_torch(*key)
    micro_batch = MicroBatch({**micro_batch.batch, "is_rehearsal": True}, micro_batch.examples)
    micro_batch = complete_batch(engine, task, micro_batch, None)
    if task.pools:
        pool([micro_batch], engine.world)
    if start_step := task.update_rule.start_step:
        start_step(engine.optimizer, step)
    Update(engine, task, step, key, [micro_batch]).rehearse()


class Update:
    def __init__(
        self, engine: Engine, task: Task, step: int, key: tuple[int, ...], micro_batches: list[MicroBatch]
    ) -> None:
        self._engine, self._task, self._number, self._key, self._micro_batches = engine, task, step, key, micro_batches
        self._counts = engine.world.sum(count_locally(micro_batches))
        # A NaN in the forward pass would stay in running statistics for good.
        self._buffers_before = {name: buffer.clone() for name, buffer in engine.buffers().items()}

    def run(self, learning_rate: float) -> StepResult:
        engine, loss_weights = self._engine, self._task.loss_weights
        scale_could_fall = engine.can_lower_loss_scale()
        totals = Totals()
        for index, micro_batch in enumerate(self._micro_batches):
            sums = self._accumulate(index, last=index == len(self._micro_batches) - 1)
            totals.add_sums(sums if micro_batch.examples else {name: 0 * value for name, value in sums.items()})
        grad_norm = self._update(learning_rate)

        for name in loss_weights:
            totals.sums[name] = totals.sums[name] / (self._counts[name] or 1)
        totals.add_counts({**self._counts, **dict.fromkeys(loss_weights, 1.0)})
        overflowed = False
        if not math.isfinite(grad_norm):
            self._restore_buffers()
            means = totals.means(engine.world)
            loss_is_finite = all(math.isfinite(means[name]) for name in loss_weights)
            overflowed = loss_is_finite and scale_could_fall
        return StepResult(totals, grad_norm, overflowed)

    def _update(self, learning_rate: float) -> float:
        engine, prune = self._engine, self._task.update_rule.prune
        if prune is None:
            return engine.step(learning_rate)
        weights = {name: engine.read(name, WEIGHT).clone() for name in engine.trainable}
        gradients = {name: engine.read_gradient(name) for name in engine.trainable}
        grad_norm = engine.step(learning_rate)
        if math.isfinite(grad_norm):
            for name, keep in prune(self._number, weights, gradients).items():
                engine.write(name, WEIGHT, engine.read(name, WEIGHT) * keep)
        return grad_norm

    def diagnose(self) -> list[tuple[str, list[int]]]:
        """Replays the update and changes nothing. Returns where each micro-batch of this rank went wrong."""
        findings = []
        for index, micro_batch in enumerate(self._micro_batches):
            with NonFiniteDetector(self._engine.wrapped) as detector, torch.compiler.set_stance("force_eager"):
                sums = self._accumulate(index, last=False)
            bad_terms = [name for name in self._task.loss_weights if not sums[name].isfinite()]
            finding = detector.forward_finding or (f"the sum `{bad_terms[0]}`" if bad_terms else None)
            if micro_batch.examples and (finding := finding or detector.backward_finding):
                findings.append((finding, micro_batch.examples))
        self._drop_gradients()
        return findings

    def rehearse(self) -> None:
        """Two passes, since the second one needs the most memory: it runs beside the gradients of the first."""
        self._accumulate(0, last=False)
        self._drop_gradients()

    def _drop_gradients(self) -> None:
        """A step that is sure to be skipped is the one way to do this that every engine has."""
        scaler = self._engine.loss_scaler_state()
        self._accumulate(0, last=True, poison=True)
        self._engine.step(0.0)
        self._engine.restore_loss_scaler(scaler)
        self._restore_buffers()

    def _accumulate(self, index: int, last: bool, poison: bool = False) -> Sums:
        micro_batch, world = self._micro_batches[index], self._engine.world
        # Engines average gradients over ranks, which the world size undoes.
        share = math.nan if poison else world.size * bool(micro_batch.examples)
        factors = {name: weight * share / (self._counts[name] or 1) for name, weight in self._task.loss_weights.items()}
        seed_torch(*self._key, index + 1)
        return self._engine.accumulate(partial(self._objective, factors), micro_batch.to(world.device), last)

    def _objective(self, factors: Mapping[str, float], model: Any, batch: Batch) -> tuple[torch.Tensor, Sums]:
        sums = self._task.compute_loss(model, batch)
        loss = torch.stack([sums[name].float() * factor for name, factor in factors.items()]).sum()
        # A non-finite loss can have finite gradients. Spoiling them tells all ranks, without waiting for the device.
        loss = loss * torch.where(loss.isfinite(), 1.0, math.nan)
        return loss, {name: value.detach() for name, value in sums.items()}

    def _restore_buffers(self) -> None:
        for name, buffer in self._engine.buffers().items():
            buffer.copy_(self._buffers_before[name])
