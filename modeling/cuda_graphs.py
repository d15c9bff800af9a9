"""Records the kernels of a step once, so that the host can start all of them with one call."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from trainyard import fast_paths

Step = Callable[[], None]
State = Callable[[], list[torch.Tensor]]
"""Gives the small tensors that a step changes: its tokens, its counters and some logits, but not its cache."""

STEPS_OF_THE_CHECK = 2  # the second shows whether a replay goes on from the first
_TOLERANCE = 0.01  # a replay runs the very same kernels


def can_capture(device: torch.device) -> bool:
    """A capture restricts what other threads may do with the GPU, so a program that calls from threads gets none."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return device.type == "cuda" and in_main_thread and fast_paths.is_on(fast_paths.CUDA_GRAPHS)


def checked_replay(step: Step, state: State) -> Step | None:
    """Captures the step, and returns what repeats it if that gives the step's own tokens. The state is left as it was.

    The step must change its state in place, and overwrite what an earlier try has left in its cache. Every graph is
    checked, so each is known to see the weights of its time. After None, graphs are off, and the cache is spoilt.
    """
    start = [tensor.clone() for tensor in state()]
    replays: list[Step] = []

    def rewind() -> None:
        for tensor, values in zip(state(), start, strict=True):
            tensor.copy_(values)

    def state_after(way: Step) -> list[torch.Tensor]:
        for _ in range(STEPS_OF_THE_CHECK):
            way()
        reached = [tensor.clone() for tensor in state()]
        rewind()
        return reached

    def trial() -> str | None:
        replays.append(run_and_capture(step))
        rewind()
        replayed = state_after(replays[0])  # first, so that it finds no later tokens of the eager steps in the cache
        eager = state_after(step)
        return None if all(map(_agree, replayed, eager)) else "a replay gives other tokens than the eager step"

    objection = fast_paths.prove(fast_paths.CUDA_GRAPHS, trial)
    return None if objection else replays[0]


def _agree(replayed: torch.Tensor, eager: torch.Tensor) -> bool:
    if not eager.is_floating_point():
        return torch.equal(replayed, eager)
    is_finite = eager.isfinite()  # a model that has diverged is not the graph's fault
    difference = torch.where(is_finite, replayed - eager, 0).float().norm()
    return bool(difference <= _TOLERANCE * torch.where(is_finite, eager, 0).float().norm())


def run_and_capture(step: Step) -> Step:
    """Runs the step once, and returns what repeats it. If this raises, the device is still of use."""
    caller_stream = torch.cuda.current_stream()
    stream = _capture_stream(torch.cuda.current_device())
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator_state = generator.clone_state()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(caller_stream)
    try:
        with torch.cuda.stream(stream):
            # Libraries set themselves up in this run. It also finds a wait for the device before a capture has begun.
            with _waiting_forbidden():
                step()
            # Other threads, such as the loader's and NCCL's, may go on using the device.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
    except RuntimeError as error:
        generator.graphsafe_set_state(generator_state)  # a capture that breaks off leaves it unable to draw
        cause = str(error).partition("\n")[0]
        raise RuntimeError(f"capturing failed: {cause}") from None
    finally:
        caller_stream.wait_stream(stream)
    return graph.replay


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
