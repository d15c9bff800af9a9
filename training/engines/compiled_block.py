"""A block whose `forward` is compiled, and how the self-check compares it with the block as it is written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from trainyard import fast_paths
from trainyard.comparing import Call, compare
from trainyard.compiled import compile_or_go_on
from trainyard.fast_paths import COMPILED_BLOCKS

Forward = Callable[..., Any]


def compile_block(block: nn.Module) -> None:
    eager = block.forward
    compiled = compile_or_go_on(eager, COMPILED_BLOCKS)

    @wraps(eager)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if fast_paths.is_examined(COMPILED_BLOCKS):
            _examine(block, _with_packed_arguments(compiled), _with_packed_arguments(eager), (args, kwargs))
        return (compiled if fast_paths.is_on(COMPILED_BLOCKS) else eager)(*args, **kwargs)

    block.forward = forward


def _with_packed_arguments(forward: Forward) -> Forward:
    return lambda args, kwargs: forward(*args, **kwargs)


def _examine(block: nn.Module, compiled: Forward, eager: Forward, inputs: tuple[Any, Any]) -> None:
    """Running statistics change here. The self-check puts them back."""
    call = Call(inputs, dict(block.named_parameters()))
    if not _draws_random_numbers(eager, call):
        compare(COMPILED_BLOCKS, compiled, eager, *inputs, parameters=call.parameters)
        return

    # Compiled code draws other numbers for dropout. So that graph only has to run, and one without it is compared.
    def runs() -> None:
        call.outcome(compiled)

    with fast_paths.paused(COMPILED_BLOCKS):
        fast_paths.prove(COMPILED_BLOCKS, runs)
    with _evaluating(block):
        if not _draws_random_numbers(eager, call):
            compare(COMPILED_BLOCKS, compiled, eager, *inputs, parameters=call.parameters)


def _draws_random_numbers(eager: Forward, call: Call) -> bool:
    before = _random_state()
    with torch.no_grad(), fast_paths.paused(COMPILED_BLOCKS):
        call.outcome(eager)
    return not torch.equal(before, _random_state())


def _random_state() -> torch.Tensor:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


@contextmanager
def _evaluating(block: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in block.modules()}
    block.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
