"""Each fast path beside its plain twin: whether they agree, and how fast each is."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from inference.doctor.machine import seconds_each
from inference.doctor.report import Finding
from training import self_check
from training.batch_plan import Layout
from training.compiling import compile_blocks
from training.engines import plain_attention
from training.engines.engine import Engine, ReplicatedEngine
from training.engines.verdicts import Verdicts
from training.forward_only import forward_passes_of_step, short_micro_batch
from training.launch.world import World
from training.loader import collate_examples
from training.options import TrainingOptions
from training.reports import mfu
from training.reports.totals import with_total_loss
from training.step import Step
from training.task import MicroBatch, Task
from trainyard import fast_paths
from trainyard.comparing import Tolerance, largest_differences

_PATHS_OF_A_STEP = (*fast_paths.KERNELS, fast_paths.COMPILED_BLOCKS, fast_paths.COMPILED_LOSS)
_TIMED_STEPS = 3


@dataclass
class _Timed:
    tokens_per_second: float
    loss: float
    grad_norm: float


def check_step(task: Task, title: str, options: TrainingOptions, world: World, verdicts: Verdicts) -> list[Finding]:
    """Each rank takes all of the task's examples in every step. The fast paths are switched on one after another."""
    assert task.train is not None and task.blocks is not None and task.flops is not None
    on_gpu = world.device.type == "cuda"
    torch.manual_seed(options.seed)
    with world.device:
        model = task.build_model().train()
    if on_gpu:
        compile_blocks(task.blocks(model))
    engine = ReplicatedEngine(model, options, world, task.update_rule)
    examples = np.arange(len(task.train.lengths))
    whole = collate_examples(task, task.train, examples.tolist(), options.seed, 0)
    short = short_micro_batch(task, examples, Layout(1), options.seed)
    self_check.check_kernels(verdicts, forward_passes_of_step(engine, task, short, step=1))
    if on_gpu:
        self_check.check_compiled(verdicts, forward_passes_of_step(engine, task, whole, step=1))

    with _without(_PATHS_OF_A_STEP):
        plain = _time_step(engine, task, whole)
    findings = []
    latest = plain
    for position, path in enumerate(_PATHS_OF_A_STEP):
        if path not in verdicts.proven:
            findings.append(_not_proven(path))
            continue
        before = latest
        with _without(_PATHS_OF_A_STEP[position + 1 :]):
            latest = _time_step(engine, task, whole)
        findings.append(_speeds(path, latest.tokens_per_second, before.tokens_per_second))

    flops_per_token = task.flops(whole.batch) / int(task.train.lengths.sum())
    peak_flops = mfu.peak_flops(world.device, options.precision)
    share_of_peak = latest.tokens_per_second * flops_per_token / peak_flops if peak_flops else None
    return [*findings, _whole_step(title, latest, plain, share_of_peak, options)]


def check_alone(path: str, prepare: Callable[[], Callable[[], int]], world: World, verdicts: Verdicts) -> list[Finding]:
    """For a path outside the training step, which tries itself. `prepare` gives work that returns its tokens."""

    def tokens_per_second() -> float:
        work = prepare()
        counts: list[int] = []
        seconds = seconds_each(lambda: counts.append(work()), world.device, repeats=1)
        return counts[-1] / seconds

    with _without([path]):
        plain_speed = tokens_per_second()
    speed = tokens_per_second()
    verdicts.agree()
    return [_speeds(path, speed, plain_speed) if path in verdicts.proven else _not_proven(path)]


@contextmanager
def _without(paths: Sequence[str]) -> Iterator[None]:
    try:
        with fast_paths.paused(*paths):
            plain_attention.stand_in_if_off()
            yield
    finally:
        plain_attention.stand_in_if_off()


def _time_step(engine: Engine, task: Task, micro_batch: MicroBatch) -> _Timed:
    """With a learning rate of 0, every step has the same weights."""
    assert task.train is not None
    world = engine.world
    results = []
    seconds = seconds_each(
        lambda: results.append(Step(engine, task, 1, [micro_batch]).run(0.0)), world.device, _TIMED_STEPS
    )
    loss = with_total_loss(results[-1].totals.means(world), task.loss_weights)["loss"]
    return _Timed(int(task.train.lengths.sum()) / world.max([seconds])[0], loss, results[-1].grad_norm)


def _not_proven(path: str) -> Finding:
    objection = fast_paths.faults.get(path) or fast_paths.unsuited.get(path)
    if objection:
        return Finding(path, "failed", objection)
    return Finding(path, "skipped", "a run does not take it on this device and in this precision")


def _speeds(path: str, speed: float, speed_without: float) -> Finding:
    figures = {"tokens_per_second": speed, "tokens_per_second_without": speed_without}
    agreement = "agrees"
    if path in largest_differences:
        figures["largest_difference"] = largest_differences[path]
        agreement = f"agrees within {largest_differences[path]:.1e}"
    return Finding(path, "ok", f"{agreement}; {speed:,.0f} tokens/s, and {speed_without:,.0f} without it", "", figures)


def _whole_step(
    title: str, fast: _Timed, plain: _Timed, share_of_peak: float | None, options: TrainingOptions
) -> Finding:
    tolerance = Tolerance.of(torch.float32 if options.precision == "fp32" else torch.bfloat16)
    detail = (
        f"{title}: loss {fast.loss:.4f} and gradient norm {fast.grad_norm:.4f}, "
        f"and on the plain path {plain.loss:.4f} and {plain.grad_norm:.4f}"
    )
    loss_agrees = math.isclose(fast.loss, plain.loss, rel_tol=tolerance.results)
    norm_agrees = math.isclose(fast.grad_norm, plain.grad_norm, rel_tol=tolerance.gradients)
    if not (loss_agrees and norm_agrees and math.isfinite(fast.grad_norm)):
        return Finding("training_step", "failed", detail, "Train with --fast_paths false on these cards")
    figures = {"tokens_per_second": fast.tokens_per_second, "tokens_per_second_plain": plain.tokens_per_second}
    detail += f"; {fast.tokens_per_second:,.0f} tokens/s a process, and {plain.tokens_per_second:,.0f} plain"
    if share_of_peak is not None:
        figures["mfu"] = share_of_peak
        detail += f"; MFU {share_of_peak:.0%}"
    return Finding("training_step", "ok", detail, figures=figures)
