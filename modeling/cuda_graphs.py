"""Records the kernels of a step once, so that the host can start all of them with one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


class CaptureFailed(Exception):
    """The step may have run in part, so its state is of no more use. The device is."""


def run_and_capture(step: Callable[[], None]) -> Callable[[], None]:
    """Runs the step once, and returns what repeats it. It must keep its state in tensors that it changes in place."""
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
        raise CaptureFailed(str(error).partition("\n")[0]) from None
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
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
