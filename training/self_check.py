"""Before the first step, each fast path that the model takes must give its plain twin's results on this device.

The check runs the step's forward passes on the plain paths. Wherever they come to a fast path, `trainyard/comparing.py`
tries it on the side. So the core needs no list of what a model uses, and a failure cannot put the ranks out of step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from training.batch_plan import Layout
from training.engines import plain_attention
from training.engines.verdicts import Verdicts
from training.loader import EVALUATION_EPOCH, collate_examples
from training.run import Run
from training.task import MicroBatch, Split, Task
from trainyard import fast_paths

ForwardPass = Callable[[], Any]


@contextmanager
def plain_kernels() -> Iterator[None]:
    """For a trial that comes before the kernels' own, and that must not be blamed for their faults."""
    with plain_attention.standing_in(), fast_paths.paused(*fast_paths.KERNELS):
        yield


def check_kernels(verdicts: Verdicts, forward_pass: ForwardPass) -> None:
    """Attention and the loss. They come first, since compiled code is built around the ones that pass."""
    if any(map(fast_paths.is_on, fast_paths.KERNELS)):
        with (
            plain_attention.standing_in(),
            fast_paths.paused(*fast_paths.COMPILED, fast_paths.CUDA_GRAPHS),
            fast_paths.examining(*fast_paths.KERNELS),
            _random_state_kept(),
        ):
            forward_pass()
    verdicts.agree()


def check_compiled(verdicts: Verdicts, forward_pass: ForwardPass) -> None:
    """This builds the graphs, and the compiler fits their kernels to these sizes. So give it a full micro-batch."""
    with (
        fast_paths.paused(fast_paths.COMPILED_DECODING, fast_paths.CUDA_GRAPHS),  # decoding tries these by itself
        fast_paths.examining(fast_paths.COMPILED_BLOCKS, fast_paths.COMPILED_LOSS),
        _random_state_kept(),
    ):
        forward_pass()
    verdicts.agree()


def check_without_gradients(
    run: Run[Any], task: Task, split: Split, examples: np.ndarray, ask: Callable[[MicroBatch], Any]
) -> None:
    """For work that comes before any step, or has none: the reference pass, and `--eval_only`."""
    if run.world.device.type != "cuda" and not run.compiles:  # without gradients, the chunked loss is the plain one
        return
    options = run.options
    first_pass = examples[: options.per_device_eval_batch_size]
    layout = Layout(1, max_tokens=options.token_limit, pads_rows=task.pads_rows())
    chosen = layout.deal(first_pass, split.lengths)[0][0]
    micro_batch = collate_examples(task, split, chosen, options.seed, EVALUATION_EPOCH)
    check_kernels(run.verdicts, partial(ask, micro_batch))
    if run.compiles:
        check_compiled(run.verdicts, partial(ask, micro_batch))


def _random_state_kept() -> AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
