"""Compiles a model's repeated blocks: when that is worth it, where the results are kept, and what a failure does."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from training.batch_plan import BatchPlan, Layout
from training.checkpoints.resume import Progress
from training.engines.compiled_block import compile_block
from training.engines.engine import Engine
from training.engines.verdicts import Verdicts
from training.engines.zero_engine import gather_whole_blocks
from training.forward_only import forward_passes_of_step
from training.loader import StepBatches
from training.run import Run
from training.self_check import check_compiled
from training.step import rehearse
from training.task import Task
from trainyard.cache_root import cache_root
from trainyard.errors import UserError

logger = logging.getLogger(__name__)

# On an H100, compiling takes 8 to 60 seconds, and saves 40 ms a step or 4 to 30 microseconds a token.
LEAST_STEPS = 500
LEAST_TOKENS_PER_PROCESS = 3_000_000


def decide_on_compiling(run: Run[Any], task: Task, plan: BatchPlan, progress: Progress) -> bool:
    """A resumed run keeps its decision, since compiled code rounds differently."""
    assert task.train is not None
    if not run.options.fast_paths:
        return False
    if run.options.torch_compile is not None:
        return run.options.torch_compile
    device = run.world.device
    if device.type not in progress.compiles_on:
        tokens = 0.0
        if task.throughput_unit == "tokens":
            tokens = int(task.train.lengths.sum()) * run.total_steps / plan.steps_in(1)
        is_worth_it = repays_compiling(device, run.total_steps, tokens / run.world.size)
        progress.compiles_on[device.type] = is_worth_it and task.blocks is not None
    return progress.compiles_on[device.type]


def repays_compiling(device: torch.device, steps: int, tokens_per_process: float) -> bool:
    """On a CPU it does not: the products take nearly all the time there, and generating C++ takes minutes."""
    return device.type == "cuda" and (steps >= LEAST_STEPS or tokens_per_process >= LEAST_TOKENS_PER_PROCESS)


def compile_model(run: Run[Any], task: Task, model: torch.nn.Module) -> None:
    """Call this before an engine wraps the model. The graphs are built when they are first used."""
    # A folder for each rank, since the compilers' locks are not safe on every shared file system.
    keep_compiled_code_in(cache_root(run.options.cache_dir) / "compiled" / f"rank-{run.world.rank}")
    try:
        blocks = list(task.blocks(model)) if task.blocks else []
    except UserError as error:
        logger.warning("the run goes on without compiling the model's blocks: %s", error)
        return
    if run.deepspeed and run.deepspeed.stage == 3:
        gather_whole_blocks(blocks)
    compile_blocks(blocks)


def warm_up(engine: Engine, task: Task, plan: BatchPlan, layout: Layout, next_step: int, verdicts: Verdicts) -> None:
    """Compiles on the batch of step 1, also after a resume: the compiler fits its kernels to the first sizes."""
    assert task.train is not None
    logger.info("Compiling the model; --torch_compile false switches this off")
    started = time.perf_counter()
    batches = StepBatches(task, task.train, plan.examples, layout, engine.world.rank, engine.options.seed)
    check_compiled(verdicts, forward_passes_of_step(engine, task, batches[1][0], next_step))
    rehearse(engine, task, batches[1][0], next_step)  # for the graphs that run without gradients
    verdicts.agree()
    logger.info("Compiling took %.0f s", time.perf_counter() - started)


def keep_compiled_code_in(folder: Path) -> None:
    """torch's own cache is in the temporary folder, which a requeued job or a new container does not see again."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch puts its default into this variable when it is first asked for it.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        with suppress(OSError):  # a read-only cache of prepared data is no reason not to compile
            folder.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder) if os.access(folder, os.W_OK) else default_cache_dir()
    # Triton would build its driver in the home folder, which a compute node may not be able to write.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "triton")))


def compile_blocks(blocks: Iterable[torch.nn.Module]) -> None:
    """One by one, so that they share a graph, which takes seconds to build instead of minutes. It fits any length.

    Only `forward` is compiled. A block's hooks, with which ZeRO-3 fetches its weights, stay outside the graph.
    """
    for block in blocks:
        compile_block(block)
