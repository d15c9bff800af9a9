"""`--torch_compile`, for the scripts whose models are a stack of like blocks."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from training.command_line import fields_of, option
from training.options import LAYOUT_GROUP, TrainingOptions

_OPTION = fields_of(TrainingOptions)["torch_compile"].metadata
_MOST_GRAPHS = 32  # training and evaluation, kinds of layer, adapters on and off: together they pass torch's 8


@dataclass
class CompilingOptions(TrainingOptions):
    """The earlier home of `torch_compile`, which every script takes now."""

    torch_compile: bool | None = option(None, _OPTION["help"], group=LAYOUT_GROUP, sets_course=False)


def compile_blocks(blocks: Iterable[torch.nn.Module]) -> None:
    """One by one, so that they share a graph, which takes seconds to build instead of minutes. It fits any length."""
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    for block in blocks:
        block.compile(dynamic=True)
