"""Runs a task's step on one global batch, and sums up what its updates did."""

from contextlib import suppress

from training.engines.engine import Engine
from training.engines.seeding import seed_torch
from training.reports.totals import Totals
from training.task import MicroBatch, Task
from training.trainer import StepEnded, Trainer
from training.update import StepResult


class Step:
    def __init__(self, engine: Engine, task: Task, number: int, micro_batches: list[MicroBatch]) -> None:
        self._engine = engine
        self._task = task
        self._number = number
        self._micro_batches = micro_batches

    def run(self, learning_rate: float) -> StepResult:
        engine = self._engine
        self._trainer = Trainer(engine, self._task, "training", self._number, learning_rate)
        seed_torch(engine.options.seed, self._number, engine.world.rank, 0)
        _run_step(self._task, self._trainer, self._micro_batches)
        return _combined(self._trainer.results)

    def diagnose(self) -> list[tuple[str, list[int]]]:
        """After a step that was not finite, finds where each micro-batch of this rank went wrong."""
        assert self._trainer.latest_update is not None
        return self._trainer.latest_update.diagnose()

    def flops(self) -> float:
        """Counts the operations of this rank's updates. Dummies count for nothing."""
        count_flops = self._task.flops
        if count_flops is None:
            return 0.0
        return sum(count_flops(each.batch) for each in self._trainer.trained_on if each.examples)


def rehearse(
    engine: Engine, task: Task, micro_batch: MicroBatch, step: int, trainer_class: type[Trainer] = Trainer
) -> None:
    """Runs the step on one micro-batch, and leaves no trace in the model, the optimizer or the further state."""
    state_before = {name: tensor.clone() for name, tensor in task.further_state.items()}
    seed_torch(engine.options.seed, 0, engine.world.rank)
    _run_step(task, trainer_class(engine, task, "rehearsal", step), [micro_batch])
    for name, tensor in task.further_state.items():
        tensor.copy_(state_before[name])


def _run_step(task: Task, trainer: Trainer, micro_batches: list[MicroBatch]) -> None:
    with suppress(StepEnded):
        if task.step:
            task.step(trainer, micro_batches)
        else:
            trainer.update(task.compute_loss, micro_batches)
    trainer.check_nothing_pending()


def _combined(results: list[tuple[str | None, StepResult]]) -> StepResult:
    """The last update decides whether the step counts as applied. A step without any update does."""
    combined = StepResult(Totals(), grad_norm=0.0, overflowed=False, earlier_updates=len(results) - 1)
    for network, result in results:
        combined.totals.add_sums(result.totals.sums)
        combined.totals.add_counts(result.totals.counts)
        combined.grad_norm = result.grad_norm
        combined.overflowed = result.overflowed
        if network and result.applied:
            combined.network_grad_norms.setdefault(network, []).append(result.grad_norm)
    return combined
