"""Runs a few tokens through a model that no device can hold whole."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from modeling.llm.blocks import find_blocks, per_block_settings
from modeling.llm.deferred import CPU, deferred_parameters, filled, move_real_tensors, reader_of
from trainyard.errors import UserError


def cut_down(model: Any, device: torch.device) -> Any:
    """A copy on `device` with the model's first blocks, as many as it takes to include each kind of block.

    Blocks of one kind share their weights, in case a kind first appears deep in the model. Every block keeps its
    position, so the settings that a config lists by position still apply.
    """
    try:
        prefix, blocks = find_blocks(model)
    except UserError:  # there is nothing to cut, and the device may be too small for all of it
        return _copy_with_values(model, {}, CPU)
    settings = per_block_settings(model.config, len(blocks)).values()
    kinds = [
        repr((block, [weight.shape for weight in block.parameters()], [setting[index] for setting in settings]))
        for index, block in enumerate(blocks)
    ]
    donors = [kinds.index(kind) for kind in kinds]
    shared: dict[nn.Parameter, nn.Parameter] = {}
    for block, donor in zip(blocks, donors, strict=True):
        shared.update(zip(block.parameters(), blocks[donor].parameters(), strict=True))
    small = _copy_with_values(model, shared, device)
    del small.get_submodule(prefix)[max(donors) + 1 :]
    return small


def _copy_with_values(model: Any, shared: dict[nn.Parameter, nn.Parameter], device: torch.device) -> Any:
    """`shared` names the parameter whose values another one takes."""
    donors = {parameter: shared.get(parameter, parameter) for parameter in model.parameters()}
    loaded = {donor: nn.Parameter(reader_of(donor)().to(device), requires_grad=False) for donor in set(donors.values())}
    copies = {id(parameter): loaded[donor] for parameter, donor in donors.items()}
    return copy.deepcopy(model, copies).to(device)


@contextmanager
def block_by_block(model: Any, device: torch.device) -> Iterator[None]:
    """Lets a deferred model run on `device` without gradients. Each block has its weights only while it is called."""
    _, blocks = find_blocks(model)
    in_blocks = set(blocks.parameters())
    outside = [parameter for parameter in deferred_parameters(model) if parameter not in in_blocks]
    move_real_tensors(model, device)
    with filled(outside, device), ExitStack() as hooks, ExitStack() as current_block:

        def read_next(block: nn.Module, _args: Any) -> None:
            current_block.close()
            current_block.enter_context(filled(deferred_parameters(block), device))

        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(read_next))
        yield
    move_real_tensors(model, CPU)
