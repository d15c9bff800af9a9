"""The switches of the fast paths. Each path has a plain twin, and stays on only while it gives the twin's result.

Code that has a fast path asks `is_on`. While `is_examined`, it first hands both ways to `comparing.compare`.
The switches belong to the process. In a training run, `training/engines/verdicts.py` keeps them alike on all ranks.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# Under the name of a logger that a run writes to its console and its log.
logger = logging.getLogger("training.fast_paths")

PACKED_ROWS = "packed_rows"
FLASH_ATTENTION = "flash_attention"
FUSED_ATTENTION = "fused_attention"
CHUNKED_LOSS = "chunked_loss"
COMPILED_BLOCKS = "compiled_blocks"
COMPILED_LOSS = "compiled_loss"
COMPILED_DECODING = "compiled_decoding"
CUDA_GRAPHS = "cuda_graphs"
KERNELS = (FUSED_ATTENTION, FLASH_ATTENTION, CHUNKED_LOSS)
COMPILED = (COMPILED_BLOCKS, COMPILED_LOSS, COMPILED_DECODING)
ALL = (PACKED_ROWS, *KERNELS, *COMPILED, CUDA_GRAPHS)

Trial = Callable[[], str | None]
"""It says how the fast result differs from the plain one, or gives None if they agree."""

passed: set[str] = set()
faults: dict[str, str] = {}
"""Why each path that has failed is off."""
unsuited: dict[str, str] = {}
"""Why a path does not fit one of the models. That is no fault, and other models may still take the path."""

# These keep all their keys, so that compiled code depends only on the values that it asks for.
_is_on = dict.fromkeys(ALL, True)
_is_examined = dict.fromkeys(ALL, False)
_on_trial: list[str] = []


class Witness:
    """Is told of each trial. A run's witness leaves a note, so that a trial that kills the process has a verdict."""

    def begin(self, path: str) -> None:
        pass

    def end(self, path: str) -> None:
        pass


witness = Witness()


def is_on(path: str) -> bool:
    return _is_on[path]


def is_examined(path: str) -> bool:
    return _is_examined[path]


def is_on_trial() -> bool:
    return bool(_on_trial)


def switch_off(*paths: str) -> None:
    for path in paths:
        _is_on[path] = False
        _is_examined[path] = False


def note_fault(path: str, reason: str) -> None:
    """Names the fault once. The path stays on until `switch_off`, which may have to wait for the end of a step."""
    if path not in faults:
        faults[path] = reason
        level = logging.WARNING if os.environ.get("RANK", "0") == "0" else logging.INFO
        logger.log(level, "the fast path %s is switched off, and its plain path takes over: %s", path, reason)


def prove(path: str, trial: Trial, is_about_model: bool = False) -> str | None:
    """Runs the trial, and returns the objection to the path. One that `is_about_model` leaves the switch alone."""
    witness.begin(path)
    _on_trial.append(path)
    try:
        objection = _objection_from(trial)
        if objection is None:
            passed.add(path)
        elif is_about_model:
            unsuited[path] = objection
        else:
            note_fault(path, objection)
            switch_off(path)
    finally:
        _on_trial.pop()
        witness.end(path)
    return objection


def _objection_from(trial: Trial) -> str | None:
    try:
        return trial()
    except (MemoryError, torch.OutOfMemoryError):  # the plain path would need no less
        raise
    except Exception as error:
        return describe(error)


def describe(error: Exception) -> str:
    text = " ".join(str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].split())
    return f"{type(error).__name__}: {text[:400]}"


@contextmanager
def paused(*paths: str) -> Iterator[None]:
    """Inside the block, these paths are neither taken nor examined."""
    were_on = [path for path in paths if is_on(path)]
    were_examined = [path for path in paths if is_examined(path)]
    switch_off(*paths)
    try:
        yield
    finally:
        _is_on.update({path: path not in faults for path in were_on})
        _is_examined.update({path: path not in faults for path in were_examined})


@contextmanager
def examining(*paths: str) -> Iterator[None]:
    """Inside the block, the plain twins of these paths do the work, and the paths are tried on the side."""
    candidates = [path for path in paths if is_on(path)]
    with paused(*candidates):
        _is_examined.update(dict.fromkeys(candidates, True))
        try:
            yield
        finally:
            _is_examined.update(dict.fromkeys(candidates, False))


def examined() -> tuple[str, ...]:
    return tuple(filter(is_examined, ALL))
