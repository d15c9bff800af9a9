from training import update
from training.engine import WEIGHT, Engine
from training.loader import MicroBatch
from training.task import Task
from training.update import StepResult, count_locally
from training.world import World


def complete_batch(engine: Engine, task: Task, micro_batch: MicroBatch, step: int | None) -> MicroBatch:
    if task.before_step is None:
        return micro_batch
    batch = {**micro_batch.to(engine.world.device), "step": step}
    return MicroBatch(engine.call(task.before_step, batch), micro_batch.examples)


def pool(micro_batches: list[MicroBatch], world: World) -> None:
    real = [micro_batch.batch["pooled"] for micro_batch in micro_batches if micro_batch.examples]
    sums = world.sum({name: sum(float(each[name]) for each in real) for name in micro_batches[0].batch["pooled"]})
    for micro_batch in micro_batches:
        micro_batch.batch["pooled"] = sums


class Update(update.Update):
    def __init__(
        self, engine: Engine, task: Task, step: int, key: tuple[int, ...], micro_batches: list[MicroBatch]
    ) -> None:
        super().__init__(engine, task, key, micro_batches, task.compute_loss)
        self._step = step

    def run(self, learning_rate: float) -> StepResult:
        engine = self._engine
        prune = self._task.update_rule.prune
        self.backward()
        if prune is None:
            return self.apply(learning_rate)
        weights = {name: engine.read(name, WEIGHT).clone() for name in engine.trainable}
        gradients = {name: engine.read_gradient(name) for name in engine.trainable}
        result = self.apply(learning_rate)
        if result.applied:
            for name, keep in prune(self._step, weights, gradients).items():
                engine.write(name, WEIGHT, engine.read(name, WEIGHT) * keep)
        return result
